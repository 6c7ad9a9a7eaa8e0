//! What a webhook's CA bundle should hold.

use std::time::SystemTime;

use crate::x509::{Authority, Leaf, trusts};

/// The most CAs that stay in a bundle besides those in `ca.crt`.
pub(crate) const MAX_OUTGOING: usize = 8;

/// The bundle to write, unless `present` will do.
///
/// It gains every CA in `wanted` at once. It keeps its others, which another replica's
/// certificate may still need, until they expire or the overlap is over. A bundle that trusts
/// none of the certificates `in_use` is simply wrong, and is replaced.
pub(crate) fn repaired(
    present: &[Authority],
    wanted: &[Authority],
    in_use: &[&Leaf],
    overlap_over: bool,
    now: SystemTime,
) -> Option<Vec<u8>> {
    let wrong = !in_use.is_empty() && !in_use.iter().any(|leaf| trusts(present, leaf, now));
    let outgoing = present
        .iter()
        .filter(|ca| !wrong && !overlap_over && !wanted.contains(ca) && now < ca.validity.not_after)
        .take(MAX_OUTGOING);
    let bundle: Vec<_> = wanted.iter().chain(outgoing).collect();
    let same = bundle.len() == present.len() && bundle.iter().all(|ca| present.contains(ca));
    (!same).then(|| Authority::to_pem(bundle))
}
