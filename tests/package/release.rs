//! What a tag is turned into, from the programs that `make programs` has built for both
//! architectures. Run it with `make test-release`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use lastcall_tests::{Cluster, Named, Output, Route, Tool, refusal, repository, run, until};
use serde_json::{Value, json};
use tokio::process::Command;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const PROGRAMS: [&str; 2] = ["lastcall", "kubectl-lastcall"];

async fn shell(directory: &Path, script: &str) -> Output {
    let mut shell = Command::new("sh");
    shell.args(["-ec", script]).current_dir(directory).env("HELM", Tool::Helm.path());
    run(shell.env("DEPLOY", repository().join("deploy")).env("VERSION", VERSION)).await
}

fn copy_programs(directory: &Path, architecture: &str) {
    for program in PROGRAMS {
        let name = format!("{program}-{VERSION}-linux-{architecture}");
        let copied = fs::copy(repository().join("dist").join(&name), directory.join(&name));
        copied.unwrap_or_else(|error| panic!("`make programs` did not build {name}: {error}"));
    }
}

/// The arm64 programs out of the pushed image, each behind a script that emulates it.
async fn emulated(directory: &Path, image: &str) -> PathBuf {
    let pull = format!(
        "skopeo --override-arch arm64 copy --src-tls-verify=false docker://{image} dir:pulled
         mkdir root bin && tar -xzf \"$(ls -S pulled/* | head -n 1)\" -C root"
    );
    shell(directory, &pull).await.success();
    for program in PROGRAMS {
        let (script, real) =
            (directory.join("bin").join(program), directory.join("root").join(program));
        let emulator = "/usr/bin/qemu-aarch64-static";
        assert!(Path::new(emulator).exists(), "this test needs Debian's qemu-user-static");
        fs::write(&script, format!("#!/bin/sh\nexec {emulator} {} \"$@\"\n", real.display()))
            .unwrap();
        fs::set_permissions(script, fs::Permissions::from_mode(0o755)).unwrap();
    }
    directory.join("bin")
}

#[tokio::test]
async fn a_release_goes_through_a_registry_and_its_arm64_programs_guard_a_cluster() {
    let scratch = tempfile::tempdir().unwrap();
    let directory = scratch.path();
    let address = Cluster::shared_unguarded().await.free_address();
    let storage = json!({"filesystem": {"rootdirectory": directory.join("registry")}});
    let config = json!({"version": "0.1", "http": {"addr": address}, "storage": storage});
    fs::write(directory.join("registry.yml"), config.to_string()).unwrap();
    let mut registry = Command::new("docker-registry");
    registry.arg("serve").arg(directory.join("registry.yml")).kill_on_drop(true);
    let registry = registry.stdout(std::process::Stdio::null()).stderr(std::process::Stdio::null());
    let _registry = registry.spawn().expect("this test needs Debian's docker-registry and skopeo");
    until("the registry listens", || async {
        tokio::net::TcpStream::connect(address).await.is_ok()
    })
    .await;
    let publish = |tag| {
        format!("$DEPLOY/publish $HELM . {tag} {address}/Owner/lastcall https://downloads.example")
    };
    let (image, chart) = (format!("{address}/owner/lastcall"), format!("lastcall-{VERSION}.tgz"));
    let rendered = async || shell(directory, &format!("$HELM template x {chart}")).await.success();

    copy_programs(directory, "amd64");
    assert!(shell(directory, &publish("v0.0.1")).await.stderr.contains("the tag is v0.0.1"));
    shell(directory, "$DEPLOY/pack $HELM .").await.success();
    assert!(rendered().await.contains("kubernetes.io/arch: amd64"));
    copy_programs(directory, "arm64");
    shell(directory, &publish("v$VERSION")).await.success();

    shell(directory, "sha256sum --check SHA256SUMS").await.success();
    let krew = fs::read_to_string(directory.join("lastcall.yaml")).unwrap();
    let krew: Value = serde_saphyr::from_str(&krew).unwrap();
    let sums = fs::read_to_string(directory.join("SHA256SUMS")).unwrap();
    assert_eq!(krew["metadata"]["name"], "lastcall");
    let platforms = krew["spec"]["platforms"].as_array().unwrap();
    assert_eq!(platforms.len(), 2);
    for platform in platforms {
        let file =
            platform["uri"].as_str().unwrap().strip_prefix("https://downloads.example/").unwrap();
        assert!(sums.contains(&format!("{}  {file}", platform["sha256"].as_str().unwrap())));
    }
    let inspect = format!("skopeo inspect --raw --tls-verify=false docker://{image}:{VERSION}");
    let index = shell(directory, &inspect).await.json();
    let manifests = index["manifests"].as_array().unwrap().iter();
    assert_eq!(
        manifests.map(|it| &it["platform"]["architecture"]).collect::<Vec<_>>(),
        ["amd64", "arm64"]
    );
    let pull = format!(
        "rm {chart} && $HELM pull --plain-http oci://{image}/charts/lastcall --version $VERSION"
    );
    shell(directory, &pull).await.success();
    let pulled = rendered().await;
    assert!(
        pulled.contains(&format!("{image}:{VERSION}")) && !pulled.contains("kubernetes.io/arch")
    );

    let binaries = emulated(directory, &format!("{image}:{VERSION}")).await;
    let cluster = Cluster::builder().binaries(binaries).chart(directory.join(chart)).start().await;
    let node = cluster.add_node().await;
    cluster.cordon(&node).await;
    assert_eq!(cluster.lastcall(&["clear", node.name(), "-ojson"]).await.json()["verdict"], "Safe");
    assert!(
        refusal(cluster.pod().place(&node, Route::NodeName).await).contains("is being removed")
    );
}
