//! `version`: of this program, and of the replicas.

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::json;

use crate::args::{Connection, Format};
use crate::cluster::Cluster;
use crate::cluster::leases::Replicas;
use crate::terminal::exit::Exit;
use crate::terminal::output::{self, say};

const CLIENT: &str = env!("CARGO_PKG_VERSION");

/// Without a connection, it tells only this program's.
pub async fn run(connection: Option<&Connection>, format: Format) -> Result<Exit> {
    let servers = match connection {
        Some(connection) => of_replicas(connection).await.map(Some),
        None => Ok(None),
    };
    let known = servers.as_ref().ok().and_then(Option::as_ref);
    if format == Format::Text {
        say(format!("Client: {CLIENT}"));
        match known {
            Some(versions) if versions.is_empty() => say("Server: no replica is running"),
            Some(versions) => say(format!("Server: {}", versions.join(", "))),
            None => {}
        }
    } else {
        output::data(format, &json!({"client": CLIENT, "servers": known}));
    }
    servers.map(|_| Exit::Success)
}

async fn of_replicas(connection: &Connection) -> Result<Vec<String>> {
    let cluster = Cluster::connect(connection).await?;
    let replicas = Replicas::read(&cluster, None).await?;
    let versions: BTreeSet<_> = replicas.live.into_iter().map(|it| it.info.version).collect();
    Ok(versions.into_iter().collect())
}
