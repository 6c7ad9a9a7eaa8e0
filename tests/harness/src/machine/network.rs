//! A loopback subnet of a cluster's own, so that clusters never collide.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};

/// Holding this UDP port on a subnet's last address claims the subnet, across processes.
const CLAIM_PORT: u16 = 28_417;
/// Below the range that the kernel hands out, so a port that is free here stays free.
const PORTS: Range<u16> = 20_000..28_000;
/// The lower half of the subnet is for Services.
const CONTROL_PLANE: u8 = 129;
const FIRST_POD: u8 = 130;
const POD_COUNT: usize = 120;

pub struct Subnet {
    prefix: [u8; 2],
    pods: AtomicUsize,
    ports: AtomicUsize,
    _claim: UdpSocket,
}

impl Subnet {
    pub fn claim() -> Result<Self> {
        let attempt = |_| {
            let prefix = [rand::random_range(1..=254), rand::random()];
            let last = Ipv4Addr::new(127, prefix[0], prefix[1], 254);
            let claim = UdpSocket::bind((last, CLAIM_PORT)).ok()?;
            let ports = AtomicUsize::new(rand::random_range(0..PORTS.len()));
            Some(Self { prefix, pods: AtomicUsize::new(0), ports, _claim: claim })
        };
        (0..100).find_map(attempt).context(
            "cannot listen on 127.x.y.z: the local cluster needs all of 127.0.0.0/8, as on Linux",
        )
    }

    pub fn service_range(&self) -> String {
        format!("{}/25", self.address(0))
    }

    pub fn control_plane(&self) -> Ipv4Addr {
        self.address(CONTROL_PLANE)
    }

    pub fn next_pod(&self) -> Ipv4Addr {
        let offset = self.pods.fetch_add(1, Ordering::Relaxed) % POD_COUNT;
        self.address(FIRST_POD + u8::try_from(offset).expect("POD_COUNT fits a byte"))
    }

    /// An address of the control plane, whose port is free on the whole subnet.
    pub fn free_address(&self) -> SocketAddr {
        let candidates = PORTS.filter_map(|_| {
            let port = PORTS.clone().nth(self.ports.fetch_add(1, Ordering::Relaxed) % PORTS.len());
            Some(SocketAddr::from((self.control_plane(), port?)))
        });
        // The probe is on another address: a child that is being spawned may briefly inherit it.
        let mut free = candidates
            .filter(|address| TcpListener::bind((self.address(254), address.port())).is_ok());
        free.next().expect("find a free port")
    }

    fn address(&self, host: u8) -> Ipv4Addr {
        Ipv4Addr::new(127, self.prefix[0], self.prefix[1], host)
    }
}
