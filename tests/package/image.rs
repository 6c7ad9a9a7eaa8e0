//! What can be tried of the image without a container engine: its programs, linked as the
//! Dockerfile links them, in a root that holds only what a container is given.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use lastcall_tests::{Cluster, Named, Output, RELEASE, binary, repository, run, until};
use serde_json::json;
use tempfile::TempDir;
use tokio::process::Command;

const PROGRAMS: [&str; 2] = ["lastcall", "kubectl-lastcall"];
const USER: &str = "65532";

/// Reuses the dependencies that are already built, and leaves the other tests' programs alone.
async fn static_root() -> TempDir {
    let build = binary("lastcall").ancestors().nth(2).unwrap().to_owned();
    let output = build.join("static");
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--workspace", "--locked"]).args(PROGRAMS.map(|p| format!("--bin={p}")));
    // Cargo gives these to a test, and build scripts that watch them would all run again.
    for (name, _) in std::env::vars_os() {
        let own =
            ["CARGO_PKG_", "CARGO_MANIFEST_"].map(|own| name.to_string_lossy().starts_with(own));
        if own.contains(&true) {
            cargo.env_remove(name);
        }
    }
    cargo
        .env("RUSTC_WORKSPACE_WRAPPER", repository().join("deploy/static-rustc"))
        .env("CARGO_BUILD_BUILD_DIR", build)
        .env("CARGO_TARGET_DIR", &output)
        .current_dir(repository())
        .kill_on_drop(true);
    Output::from(cargo.output().await.unwrap()).success();

    let root = tempfile::tempdir_in(&output).unwrap();
    fs::set_permissions(&root, fs::Permissions::from_mode(0o755)).unwrap();
    for program in PROGRAMS {
        fs::hard_link(output.join("debug").join(program), root.path().join(program)).unwrap();
    }
    for mount_point in ["dev/random", "dev/urandom"] {
        mount(root.path(), mount_point, "");
    }
    root
}

fn mount(root: &Path, file: &str, contents: &str) {
    let path = root.join(file);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, contents).unwrap();
    for path in path.ancestors().take_while(|path| *path != root) {
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    }
}

/// Of the devices that every container runtime provides, a static program needs the random ones.
fn inside(cluster: &Cluster, root: &Path, program: &str) -> Command {
    const MOUNT_DEVICES: &str = r#"for device in /dev/random /dev/urandom; do
        mount --bind $device "$0$device" || exit; done; exec "$@""#;
    let (namespaces, enter) = if nix::unistd::geteuid().is_root() {
        ("-m", format!("chroot --userspec={USER}:{USER}"))
    } else {
        ("-mr", format!("unshare --map-user={USER} --map-group={USER} --root"))
    };
    let mut command = cluster.command("unshare");
    command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
    command.args([namespaces, "sh", "-c", MOUNT_DEVICES]).arg(root);
    command.args(enter.split(' ')).arg(root).arg(program);
    command
}

#[tokio::test]
async fn the_static_programs_abort_a_scale_down_from_an_empty_root_as_a_non_root_user() {
    let root = static_root().await;
    let root = root.path();
    let cluster = Cluster::builder().values(json!({"replicaCount": 0})).start().await;
    for program in PROGRAMS {
        let help = run(inside(&cluster, root, &format!("/{program}")).arg("--help")).await;
        let hint = "this needs util-linux 2.35, and root or user namespaces";
        assert!(help.stdout.contains("Usage:"), "{hint}: {help:?}");
    }

    let kubeconfig = kube::config::Kubeconfig::read_from(cluster.kubeconfig()).unwrap();
    let server = kubeconfig.clusters[0].cluster.clone().unwrap().server.unwrap();
    let (host, port) = server.trim_start_matches("https://").split_once(':').unwrap();
    let account = "var/run/secrets/kubernetes.io/serviceaccount";
    mount(root, &format!("{account}/token"), cluster.admin_token());
    mount(root, &format!("{account}/ca.crt"), cluster.ca());
    mount(root, &format!("{account}/namespace"), RELEASE);

    let (https, metrics) = (cluster.free_address(), cluster.free_address());
    let log = cluster.logs().join("static-lastcall.log");
    let log_file = File::create(&log).unwrap();
    let mut server = inside(&cluster, root, "/lastcall");
    server
        .args(["--namespace", RELEASE, "--bind-address", &https.ip().to_string()])
        .args([
            format!("--https-port={}", https.port()),
            format!("--metrics-port={}", metrics.port()),
        ])
        .envs([("KUBERNETES_SERVICE_HOST", host), ("KUBERNETES_SERVICE_PORT", port)])
        .stdout(log_file.try_clone().unwrap())
        .stderr(log_file);
    let mut server = server.spawn().unwrap();

    // A static glibc may crash on a host name, so reach the API server by one.
    mount(root, "etc/hosts", &format!("{host} api.test\n"));
    let by_name = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "users": [{"name": "test", "user": {"token": cluster.admin_token()}}],
        "clusters": [{"name": "test", "cluster": {
            "server": format!("https://api.test:{port}"),
            "tls-server-name": host,
            "certificate-authority": format!("/{account}/ca.crt"),
        }}],
    });
    mount(root, "kubeconfig", &by_name.to_string());
    until("the server has a certificate", || {
        let log = fs::read_to_string(&log).unwrap();
        assert_eq!(server.try_wait().unwrap(), None, "the server stopped: {log}");
        std::future::ready(log.contains("serving a new certificate"))
    })
    .await;
    let node = cluster.add_node().await;
    let pod = cluster.bind_new_pod(&node).await;
    cluster.cordon(&node).await;

    let mut plugin = inside(&cluster, root, "/kubectl-lastcall");
    let output =
        run(plugin.args(["clear", node.name(), "-o", "json"]).env("KUBECONFIG", "/kubeconfig"))
            .await;

    assert_eq!(output.code, Some(3), "{output:?}");
    assert_eq!(output.json()["pods"][0]["name"], pod.name());
}

#[test]
fn the_dockerfile_links_and_ships_what_is_tested_here() {
    let dockerfile = fs::read_to_string(repository().join("deploy/Dockerfile")).unwrap();
    let (build, image) = dockerfile.split_once("\nFROM scratch\n").unwrap();
    let image: Vec<_> = image.lines().filter(|line| !line.starts_with('#')).collect();
    let programs = PROGRAMS.map(|program| format!("/source/target/release/{program}")).join(" ");

    assert!(build.contains("RUSTC_WORKSPACE_WRAPPER=/source/deploy/static-rustc"));
    assert!(build.contains(concat!("rust:", env!("CARGO_PKG_RUST_VERSION"), "-")));
    let copy = format!("COPY --from=build {programs} /");
    assert_eq!(image, [&copy, &format!("USER {USER}:{USER}"), r#"ENTRYPOINT ["/lastcall"]"#]);
}
