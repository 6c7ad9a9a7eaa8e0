use std::time::Duration;

use rcgen::{KeyPair, PKCS_ECDSA_P256_SHA256, PKCS_ECDSA_P384_SHA384};

use super::{DAY, World};
use crate::bundle::MAX_OUTGOING;
use crate::issue::Signer;
use crate::plan::Change::{AddCa, Create, Renew, Restore, Retire, Switch};
use crate::plan::OVERLAP;
use crate::secret::{CA_CRT, CA_KEY, TLS_CRT, TLS_KEY};
use crate::x509::Authority;

#[test]
fn a_replica_that_only_wakes_when_it_asks_to_renews_and_rotates_in_order() {
    let mut world = World::new("--certificate-validity=9h --ca-validity=30h");
    let start = world.now.monotonic;
    let mut replica = world.replica();
    let mut history = Vec::new();

    while world.now.monotonic - start < Duration::from_hours(27) {
        let (changes, decision) = world.run(&mut replica);
        let at = (world.now.monotonic - start).as_secs();
        history.extend(changes.into_iter().map(|change| (at / 3600, at % 3600, change)));
        world.wait(decision.wake_after);
        assert!(world.trusts(&replica), "{history:?}");
    }

    let renewals = [(0, 0, Create), (6, 0, Renew), (12, 0, Renew), (18, 0, Renew)];
    let rotation = [(20, 0, AddCa), (20, 30, Switch), (21, 30, Retire), (26, 30, Renew)];
    assert_eq!(history, [renewals, rotation].concat());
    assert_eq!(world.trusted_count(), 1);
}

#[test]
fn new_keys_are_p256_also_under_the_p384_ca_of_an_earlier_release() {
    let curve = |world: &mut World, key| {
        KeyPair::from_pem(str::from_utf8(&world.data()[key]).unwrap()).unwrap().algorithm()
    };
    let mut world = World::new("");
    world.started();
    assert_eq!([TLS_KEY, CA_KEY].map(|key| curve(&mut world, key)), [&PKCS_ECDSA_P256_SHA256; 2]);

    let (mut world, mut params) = (World::new(""), rcgen::CertificateParams::default());
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Constrained(0));
    params.not_before = (world.now.wall - DAY).into();
    params.not_after = (world.now.wall + 1000 * DAY).into();
    let key = KeyPair::generate_for(&PKCS_ECDSA_P384_SHA384).unwrap();
    let earlier =
        [(CA_CRT, params.self_signed(&key).unwrap().pem()), (CA_KEY, key.serialize_pem())];
    world.secret = Some(earlier.map(|(key, value)| (key.into(), value.into())).into());

    let replica = world.started();

    assert!(world.trusts(&replica));
    assert_eq!(curve(&mut world, TLS_KEY), &PKCS_ECDSA_P256_SHA256);
    assert_eq!(curve(&mut world, CA_KEY), &PKCS_ECDSA_P384_SHA384);
}

#[test]
fn a_damaged_secret_is_restored_as_it_was() {
    let mut other = World::new("");
    other.started();
    let mut world = World::new("");
    let mut replica = world.started();
    let (good, bundles) = (world.data().clone(), world.bundles.clone());
    let mut damaged = vec![None, Some([].into())];
    for key in [TLS_CRT, TLS_KEY, CA_CRT, CA_KEY] {
        let cut = good[key][..good[key].len() / 2].to_vec();
        for value in [b"\xff rubbish".to_vec(), cut, other.data()[key].clone()] {
            let mut data = good.clone();
            data.insert(key.into(), value);
            damaged.push(Some(data));
        }
    }

    for secret in damaged {
        world.secret = secret;
        assert_eq!(world.run(&mut replica).0, [Restore]);
        assert_eq!((world.secret.as_ref(), &world.bundles), (Some(&good), &bundles));
    }
}

#[test]
fn a_new_replica_that_finds_no_secret_keeps_its_peers_trusted() {
    let mut world = World::new("");
    let mut old = world.started();
    let first = old.serving().cloned();
    world.secret = None;

    let new = world.started();
    world.run(&mut old);
    assert!(world.trusts(&old) && world.trusts(&new));
    assert_eq!(old.serving(), first.as_ref(), "not every API server knows the new CA yet");

    world.wait(world.settings.settle());
    world.run(&mut old);
    assert_eq!(old.serving(), new.serving());
    world.run(&mut old);
    world.wait(OVERLAP);
    world.run(&mut old);
    assert_eq!(world.trusted_count(), 1);
}

#[test]
fn removing_the_ca_key_rotates_and_a_restart_only_lengthens_the_wait() {
    let mut world = World::new("");
    let mut replica = world.started();
    world.data().remove(CA_KEY);
    assert_eq!(world.run(&mut replica).0, [AddCa]);

    world.wait(world.settings.settle());
    let mut restarted = world.replica();
    assert_eq!(world.run(&mut restarted).0, []);
    world.wait(world.settings.settle());
    assert_eq!(world.run(&mut restarted).0, [Switch]);
    assert!(world.trusts(&replica) && world.trusts(&restarted));
}

#[test]
fn a_new_ca_does_not_sign_until_every_webhook_has_it() {
    let mut world = World::new("");
    let mut replica = world.started();
    let old_bundle = world.bundles[0].clone();
    world.data().remove(CA_KEY);
    world.run(&mut replica);
    let one_behind = [world.bundles[0].clone(), old_bundle];

    for bundles in [None, None, Some(&one_behind[..]), Some(&one_behind[..])] {
        world.wait(DAY);
        let decision = replica.decide(world.secret.as_ref(), bundles, world.now).unwrap();
        assert_eq!(decision.secret, None);
    }
}

#[test]
fn a_start_after_a_long_time_down_replaces_what_has_expired() {
    for (days, expected) in
        [(59, vec![]), (61, vec![Renew]), (91, vec![Renew]), (2000, vec![Create])]
    {
        let mut world = World::new("");
        world.started();
        world.wait(days * DAY);
        let mut replica = world.replica();
        assert_eq!(world.run(&mut replica).0, expected, "after {days} days");
        assert!(world.trusts(&replica));
        assert_eq!(world.trusted_count(), 1);
    }
}

#[test]
fn replicas_with_different_validities_settle_on_the_shorter() {
    let mut world = World::new("");
    let mut long = world.started();
    let mut short = World::new("--certificate-validity=1d").replica();

    assert_eq!(world.run(&mut short).0, [Renew]);
    assert_eq!(world.run(&mut long).0, []);
    assert_eq!(long.serving().unwrap().validity.not_after, world.now.wall + DAY);
}

#[test]
fn a_wiped_or_wrong_bundle_is_replaced_and_a_padded_one_is_bounded() {
    let mut world = World::new("");
    let mut replica = world.started();
    let good = world.bundles.clone();
    let strangers: Vec<_> =
        (0..20).map(|_| Signer::generate(DAY, world.now.wall).unwrap().authority).collect();
    let strangers = Authority::to_pem(&strangers);

    for bundle in [Vec::new(), b"rubbish".to_vec(), strangers.clone()] {
        world.bundles[1] = bundle;
        assert_eq!(world.run(&mut replica).0, []);
        assert_eq!(world.bundles, good);
    }
    world.bundles[0].extend(strangers);
    world.run(&mut replica);
    assert_eq!(world.trusted_count(), 1 + MAX_OUTGOING);
}
