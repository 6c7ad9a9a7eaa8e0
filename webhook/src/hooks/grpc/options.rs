//! The proxy's flags.

use std::path::PathBuf;

use http::uri::Authority;

#[derive(Clone, Debug, clap::Args)]
#[group(id = "grpc")]
pub struct Options {
    /// HOST:PORT of Cluster Autoscaler's externalgrpc provider. Turns the gRPC proxy on
    #[arg(long = "grpc-provider", env = "LASTCALL_GRPC_PROVIDER", value_name = "HOST:PORT",
          value_parser = host_and_port, requires_all = ["server_tls", "provider_tls"])]
    pub provider: Option<Authority>,
    /// The port of the gRPC proxy
    #[arg(long = "grpc-port", env = "LASTCALL_GRPC_PORT", default_value_t = 8086)]
    pub port: u16,
    /// Holds the proxy's serving certificate (tls.crt, tls.key) and the autoscaler's CA (ca.crt)
    #[arg(
        long = "grpc-server-tls",
        env = "LASTCALL_GRPC_SERVER_TLS",
        value_name = "DIRECTORY",
        requires = "provider"
    )]
    pub server_tls: Option<PathBuf>,
    /// Holds the proxy's client certificate (tls.crt, tls.key) and the provider's CA (ca.crt)
    #[arg(
        long = "grpc-provider-tls",
        env = "LASTCALL_GRPC_PROVIDER_TLS",
        value_name = "DIRECTORY",
        requires = "provider"
    )]
    pub provider_tls: Option<PathBuf>,
}

fn host_and_port(text: &str) -> Result<Authority, &'static str> {
    let address = text.parse::<Authority>().ok().filter(|address| {
        !address.host().is_empty() && address.port_u16().is_some_and(|port| port > 0)
    });
    address.filter(|_| !text.contains('@')).ok_or("write HOST:PORT, without a scheme or a path")
}

#[cfg(test)]
mod tests {
    use super::host_and_port;

    #[test]
    fn the_provider_is_a_host_and_a_port() {
        for good in ["provider.kube-system.svc:8086", "127.0.0.1:1", "[::1]:8086"] {
            assert_eq!(host_and_port(good).unwrap(), good);
        }
        for bad in ["", "host", ":1", "host:0", "host:70000", "http://host:1", "h:1/x", "a@h:1"] {
            assert!(host_and_port(bad).is_err(), "{bad}");
        }
    }
}
