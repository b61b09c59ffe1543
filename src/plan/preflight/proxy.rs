//! Finds what keeps a host from kube-proxy's mode. kube-proxy removes the old mode's rules before it tries the new one,
//! so a switch that cannot work is refused on a node too.

use super::{CheckedHost, Finding, Weight};
use crate::components::proxy::{self, Mode};
use crate::error::Error;
use crate::inventory::Concern;

/// The oldest kernel and the oldest `nft` with which kube-proxy starts in the mode `nftables`.
const KERNEL: [u32; 2] = [5, 13];
const NFT: [u32; 3] = [1, 0, 1];

/// The mode that this run gives the host, unless it has that already.
pub(super) fn new_mode(checked: &CheckedHost<'_>) -> Option<Mode> {
    let mode = Mode::of(checked.host);
    (checked.playbooks.iter().any(|it| proxy::is_its(it)) && Mode::on(checked.state) != Some(mode)).then_some(mode)
}

/// Whether a version such as `5.10.0-33-amd64` is below `least`. One that cannot be read is not.
fn is_below(version: &str, least: &[u32]) -> bool {
    let numbers = Vec::from_iter(version.split(['.', '-', '+']).map_while(|part| part.parse::<u32>().ok()));
    numbers.len() >= 2 && numbers.as_slice() < least
}

pub(super) fn findings(checked: &CheckedHost<'_>) -> Vec<Finding> {
    if new_mode(checked) != Some(Mode::Nftables) {
        return Vec::new();
    }
    let conditions = &checked.state.conditions;
    let parts = [("kernel", &conditions.kernel, &KERNEL[..]), ("nft", &conditions.nft, &NFT[..])];
    let finding = |(part, version, least): (&str, &Option<String>, &[u32])| {
        let version = version.as_ref().filter(|version| is_below(version, least))?;
        let least = Vec::from_iter(least.iter().map(u32::to_string)).join(".");
        let error = Error::failed(format!("its {part} is {version}, and kube-proxy's mode nftables needs {least}"))
            .help(
                "use a newer release of the distribution, or set `mode = \"iptables\"` in kube-proxy's config for it",
            );
        checked.concern(Concern::Kernel, Weight::Refusal, error)
    };
    parts.into_iter().filter_map(finding).collect()
}
