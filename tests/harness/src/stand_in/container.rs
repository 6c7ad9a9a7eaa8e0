//! Turns a pod's container into a local command.

use std::collections::BTreeMap;
use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::{ConfigMap, EnvVar, PodSpec, Secret, Volume};
use tokio::process::Command;

use super::StandIns;
use crate::RELEASE;
use crate::objects::service_account_token;

pub struct Container<'a> {
    pub pod_name: &'a str,
    pub spec: &'a PodSpec,
    pub address: Ipv4Addr,
    pub api_server: SocketAddr,
}

impl Container<'_> {
    pub async fn command(&self, stand_ins: &StandIns) -> Result<Command> {
        let container = &self.spec.containers[0];
        let plane = &stand_ins.plane;

        let mut mounts = Vec::new();
        for mount in container.volume_mounts.iter().flatten() {
            let mut volumes = self.spec.volumes.iter().flatten();
            let volume = volumes.find(|volume| volume.name == mount.name).context("no volume")?;
            let directory = plane.sandbox.files.join(self.pod_name).join(&mount.name);
            fill(stand_ins, volume, &directory).await?;
            mounts.push((format!("{}/", mount.mount_path), format!("{}/", directory.display())));
        }
        let relocate = |text: &str| {
            let mount = mounts.iter().find(|(inside, _)| text.contains(inside));
            mount.map_or(text.to_owned(), |(inside, outside)| text.replacen(inside, outside, 1))
        };

        let words = [&container.command, &container.args].map(|w| w.clone().unwrap_or_default());
        let words = words.concat();
        let (program, arguments) = words.split_first().context("the container has no command")?;
        // An image whose repository is a path stands for the programs in that directory.
        let image = container.image.as_deref().and_then(|image| image.rsplit_once(':'));
        let own =
            image.map(|(repository, _)| Path::new(repository)).filter(|path| path.is_absolute());
        let mut command = plane
            .sandbox
            .command(own.unwrap_or(&stand_ins.binaries).join(program.trim_matches('/')));
        command.args(arguments.iter().map(|word| relocate(word))).env_clear();
        for variable in container.env.iter().flatten() {
            command.env(&variable.name, relocate(&self.value_of(variable)?));
        }

        let account = self.spec.service_account_name.as_deref().unwrap_or("default");
        let token = service_account_token(&stand_ins.api(), account, None).await?;
        command.env("KUBECONFIG", plane.kubeconfig(self.api_server, &token, RELEASE));
        command.env("LASTCALL_BIND_ADDRESS", self.address.to_string());
        Ok(command)
    }

    fn value_of(&self, variable: &EnvVar) -> Result<String> {
        let Some(source) = &variable.value_from else {
            return Ok(variable.value.clone().unwrap_or_default());
        };
        Ok(match source.field_ref.as_ref().map(|field| field.field_path.as_str()) {
            Some("metadata.name") => self.pod_name.to_owned(),
            Some("metadata.namespace") => RELEASE.to_owned(),
            Some("status.podIP") => self.address.to_string(),
            _ => bail!("the kubelet stand-in cannot fill in {}", variable.name),
        })
    }
}

async fn fill(stand_ins: &StandIns, volume: &Volume, directory: &Path) -> Result<()> {
    let files: BTreeMap<String, Vec<u8>> = if let Some(source) = &volume.config_map {
        let data = stand_ins.api::<ConfigMap>().get(&source.name).await?.data;
        data.into_iter().flatten().map(|(name, text)| (name, text.into_bytes())).collect()
    } else if let Some(name) = volume.secret.as_ref().and_then(|from| from.secret_name.as_ref()) {
        let data = stand_ins.api::<Secret>().get(name).await?.data;
        data.into_iter().flatten().map(|(name, bytes)| (name, bytes.0)).collect()
    } else {
        bail!("the kubelet stand-in mounts only Secrets and ConfigMaps, not {}", volume.name)
    };
    fs::create_dir_all(directory)?;
    for (name, contents) in files {
        fs::write(directory.join(name), contents)?;
    }
    Ok(())
}
