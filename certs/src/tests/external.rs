use std::time::SystemTime;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::{DAY, World};
use crate::issue::Signer;
use crate::secret::{CA_CRT, Data, TLS_CRT, TLS_KEY};
use crate::x509::Authority;

const EXTERNAL: &str = "--certificate-mode=external";
const HOST: &str = "lastcall.ops.svc";

fn new_ca(world: &World) -> Signer {
    Signer::generate(1000 * DAY, world.now.wall - 100 * DAY).unwrap()
}

fn issued(ca: &Signer, host: &str, at: SystemTime) -> Data {
    let (chain, key) = ca.issue(vec![host.into()], 10 * DAY, at).unwrap();
    let bundle = Authority::to_pem([&ca.authority]);
    [(TLS_CRT.into(), chain), (TLS_KEY.into(), key), (CA_CRT.into(), bundle)].into()
}

#[test]
fn a_bad_secret_is_reported_and_the_last_good_certificate_stays() {
    let mut world = World::new(EXTERNAL);
    let (ca, now) = (new_ca(&world), world.now.wall);
    let good = issued(&ca, HOST, now);
    let other = issued(&new_ca(&world), HOST, now);
    let with = |key: &str, value: &[u8]| {
        Some(good.clone().into_iter().chain([(key.into(), value.into())]).collect())
    };
    world.secret = Some(good.clone());
    let mut replica = world.started();
    let (serving, bundles) = (replica.serving().cloned(), world.bundles.clone());

    for (secret, problem) in [
        (None, "it does not exist"),
        (with(TLS_CRT, b""), "tls.crt is missing"),
        (with(TLS_CRT, b"rubbish"), "tls.crt is not a PEM certificate"),
        (with(TLS_KEY, b"rubbish"), "tls.key is not an unencrypted PEM private key"),
        (with(TLS_KEY, &other[TLS_KEY]), "tls.key does not match tls.crt"),
        (with(CA_CRT, b""), "ca.crt is missing"),
        (with(CA_CRT, &other[CA_CRT]), "a valid CA in ca.crt"),
        (Some(issued(&ca, HOST, now - 11 * DAY)), "tls.crt expired at 2024-10-03T00:00:00Z"),
        (Some(issued(&ca, HOST, now + DAY)), "not valid before 2024-10-04T23:00:00Z"),
        (Some(issued(&ca, "lastcall.other.svc", now)), "the DNS name lastcall.ops.svc"),
    ] {
        world.secret = secret;
        world.bundles[0].clear();
        let (changes, decision) = world.run(&mut replica);
        let reported = decision.problem.unwrap();
        assert!(reported.starts_with("Secret ops/lastcall-tls: "), "{reported}");
        assert!(reported.ends_with(problem), "{reported}");
        assert_eq!(changes, []);
        assert_eq!((replica.serving(), &world.bundles), (serving.as_ref(), &bundles));
    }
    world.secret = Some(issued(&ca, HOST, now));
    assert_eq!(world.run(&mut replica).1.problem, None);
    assert_ne!(replica.serving(), serving.as_ref());
}

#[test]
fn a_certificate_of_a_new_ca_waits_until_that_ca_has_settled() {
    let mut world = World::new(EXTERNAL);
    world.secret = Some(issued(&new_ca(&world), HOST, world.now.wall));
    let (mut prompt, lagging) = (world.started(), world.started());

    world.secret = Some(issued(&new_ca(&world), HOST, world.now.wall));
    let wait = world.run(&mut prompt).1.wake_after;
    assert_eq!((prompt.serving(), wait), (lagging.serving(), world.settings.settle()));
    world.wait(wait);
    world.run(&mut prompt);

    assert_ne!(prompt.serving(), lagging.serving());
    assert!(world.trusts(&prompt) && world.trusts(&lagging));
}

#[test]
fn a_self_signed_certificate_may_be_its_own_ca() {
    let mut world = World::new(EXTERNAL);
    let key = rcgen::KeyPair::generate().unwrap();
    let mut params = rcgen::CertificateParams::new([HOST.to_owned()]).unwrap();
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    let pem = params.self_signed(&key).unwrap().pem();
    let entries = [(TLS_CRT, pem.clone()), (CA_CRT, pem), (TLS_KEY, key.serialize_pem())];
    world.secret = Some(entries.map(|(key, value)| (key.into(), value.into())).into());

    let replica = world.started();

    assert!(world.trusts(&replica));
}

#[test]
fn without_injection_no_ca_is_needed() {
    let mut world = World::new("--certificate-mode=external --inject-ca-bundle=false");
    world.bundles.clear();
    world.secret = Some(issued(&new_ca(&world), HOST, world.now.wall));
    world.data().remove(CA_CRT);

    assert!(world.started().serving().is_some());
}

#[test]
fn no_damage_to_a_secret_leaves_a_replica_distrusted() {
    let mut random = StdRng::seed_from_u64(1);
    let mut world = World::new(EXTERNAL);
    let good = issued(&new_ca(&world), HOST, world.now.wall);
    world.secret = Some(good.clone());
    let mut replica = world.started();
    let mut refused = 0;

    for _ in 0..60 {
        world.secret = Some(good.clone());
        let value = world.data().values_mut().nth(random.random_range(0..3)).unwrap();
        let position = random.random_range(0..value.len());
        value[position] = random.random_range(b'+'..=b'z');
        refused += usize::from(world.run(&mut replica).1.problem.is_some());
        assert!(world.trusts(&replica));
    }
    assert!(refused > 30, "{refused}");
}
