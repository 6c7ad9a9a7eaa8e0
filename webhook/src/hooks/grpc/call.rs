//! What a call's headers say: whether it deletes nodes, and how long its caller waits.

use std::time::Duration;

use http::request::Parts;
use http::{HeaderMap, Method, Version, header};

use crate::http::{Cause, Refusal};

const SERVICE: &str = "clusterautoscaler.cloudprovider.v1.externalgrpc.CloudProvider";
const DELETE_NODES: &str = "NodeGroupDeleteNodes";
const TIMEOUT: &str = "grpc-timeout";
/// Half a clearance's TTL, so that no deletion is under way when its clearances run out.
const MOST_PATIENCE: Duration = Duration::from_secs(300);

#[derive(Debug, PartialEq, Eq)]
pub enum Kind {
    Deletion,
    Other,
}

/// Providers differ in how they treat case, escapes, slashes and queries, and may speak JSON too.
/// So whatever one of them could take for a deletion is either checked as one, or refused.
pub fn kind(head: &Parts) -> Result<Kind, Refusal> {
    if head.method != Method::POST || head.version != Version::HTTP_2 {
        return Err(Refusal::new(Cause::Malformed, "this port takes only gRPC: POST over HTTP/2"));
    }
    let is_name = |name: &str| {
        !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    };
    let path = head.uri.path_and_query().map_or("", |path| path.as_str());
    let names = path.strip_prefix('/').and_then(|names| names.split_once('/'));
    let (service, method) = names
        .filter(|(service, method)| service.split('.').all(is_name) && is_name(method))
        .ok_or_else(|| Refusal::new(Cause::NotFound, format!("not /SERVICE/METHOD: {path}")))?;
    if !method.eq_ignore_ascii_case(DELETE_NODES) {
        return Ok(Kind::Other);
    }
    if (service, method) != (SERVICE, DELETE_NODES) {
        let message = format!("nodes are deleted only through /{SERVICE}/{DELETE_NODES}");
        return Err(Refusal::new(Cause::NotFound, message));
    }
    let types: Vec<_> = head.headers.get_all(header::CONTENT_TYPE).iter().collect();
    let is_protobuf = types == ["application/grpc"] || types == ["application/grpc+proto"];
    if !is_protobuf || head.headers.contains_key(header::CONTENT_ENCODING) {
        let message = "a deletion must be application/grpc, with no content-encoding";
        return Err(Refusal::new(Cause::Malformed, message));
    }
    Ok(Kind::Deletion)
}

/// How long to wait for the start of the answer.
pub fn patience(headers: &HeaderMap) -> Result<Duration, Refusal> {
    let Some(value) = headers.get(TIMEOUT) else { return Ok(MOST_PATIENCE) };
    let patience = value.to_str().ok().and_then(parse_timeout).ok_or_else(|| {
        Refusal::new(Cause::Malformed, format!("{TIMEOUT} is not up to 8 digits and a unit"))
    })?;
    Ok(patience.min(MOST_PATIENCE))
}

pub fn set_patience(headers: &mut HeaderMap, left: Duration) {
    let mut request = tonic::Request::new(());
    request.set_timeout(left);
    headers.extend(request.into_parts().0.into_headers());
}

fn parse_timeout(text: &str) -> Option<Duration> {
    let (digits, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    let well_formed = digits.len() <= 8 && digits.bytes().all(|byte| byte.is_ascii_digit());
    unit.checked_mul(digits.parse().ok().filter(|_| well_formed)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kind_of(path: &str, headers: &[(&str, &str)]) -> Result<Kind, Cause> {
        let mut request = http::Request::post(path).version(Version::HTTP_2);
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        kind(&request.body(()).unwrap().into_parts().0).map_err(|refusal| refusal.cause)
    }

    #[test]
    fn a_deletion_is_checked_or_refused_however_it_is_spelt() {
        let grpc = ("content-type", "application/grpc");
        let exact = format!("/{SERVICE}/{DELETE_NODES}");
        assert_eq!(kind_of(&exact, &[grpc]), Ok(Kind::Deletion));
        assert_eq!(kind_of(&format!("https://proxy{exact}"), &[grpc]), Ok(Kind::Deletion));
        assert_eq!(kind_of("/grpc.health.v1.Health/Watch", &[grpc]), Ok(Kind::Other));
        for path in [
            format!("{exact}/"),
            format!("{exact}?"),
            format!("{exact};a"),
            format!("{exact}."),
            format!("/{exact}"),
            format!("/a/..{exact}"),
            exact.to_lowercase(),
            exact.replace("v1", "v2"),
            exact.replace("Nodes", "N%6fdes"),
            exact.replace("/Node", "%2FNode"),
        ] {
            assert_eq!(kind_of(&path, &[grpc]), Err(Cause::NotFound), "{path}");
        }
        let json = ("content-type", "application/grpc+json");
        for headers in [&[][..], &[json], &[grpc, json], &[grpc, ("content-encoding", "gzip")]] {
            assert_eq!(kind_of(&exact, headers), Err(Cause::Malformed), "{headers:?}");
        }
    }

    #[test]
    fn patience_is_the_callers_up_to_five_minutes() {
        let millis = |text: &str| {
            let headers = HeaderMap::from_iter([(TIMEOUT.parse().unwrap(), text.parse().unwrap())]);
            patience(&headers).ok().map(|patience| patience.as_millis())
        };
        let good = [("2M", 120_000), ("5S", 5000), ("7m", 7), ("4999000u", 4999), ("9000000n", 9)];
        for (text, expected) in good.into_iter().chain([("99999999H", 300_000)]) {
            assert_eq!(millis(text), Some(expected), "{text}");
        }
        for bad in ["", "S", "5", "5s", "+5S", "-5S", "1.5S", "123456789n"] {
            assert_eq!(millis(bad), None, "{bad}");
        }
        assert_eq!(patience(&HeaderMap::new()).unwrap(), Duration::from_secs(300));
    }
}
