//! The kinds of host key and certificate that ssh_config allows.

use russh::keys::{Certificate, PublicKey};

use super::config::Options;

/// OpenSSH refuses RSA keys shorter than this, whatever its configuration says.
const MIN_RSA_BITS: u64 = 1024;

#[derive(Clone)]
pub struct KeyRules {
    /// The comma-separated `HostKeyAlgorithms`. Without a configuration, every algorithm that kpush supports is
    /// allowed.
    algorithms: Option<String>,
    /// The comma-separated `CASignatureAlgorithms`. Without a configuration, OpenSSH's default applies.
    signatures: Option<String>,
    rsa_bits: u64,
}

impl KeyRules {
    pub fn new(options: &Options) -> Self {
        Self {
            algorithms: options.get("hostkeyalgorithms").map(str::to_owned),
            signatures: options.get("casignaturealgorithms").map(str::to_owned),
            rsa_bits: options.count("requiredrsasize").unwrap_or(MIN_RSA_BITS),
        }
    }

    pub fn allows(&self, algorithm: &str) -> bool {
        self.algorithms.as_ref().is_none_or(|list| has(list, algorithm))
    }

    pub fn weakness(&self, key: &PublicKey) -> Option<String> {
        let bits = u64::from(key.key_data().rsa()?.key_size());
        (bits < self.rsa_bits).then(|| format!("it has {bits} bits, and `RequiredRSASize` is {}", self.rsa_bits))
    }

    pub fn signature_flaw(&self, certificate: &Certificate) -> Option<String> {
        let algorithm = certificate.signature().algorithm();
        // By default OpenSSH refuses only RSA with SHA-1, and DSA.
        let usual = !["ssh-rsa", "ssh-dss"].contains(&algorithm.as_str());
        let allowed = self.signatures.as_ref().map_or(usual, |list| has(list, algorithm.as_str()));
        (!allowed).then(|| format!("it is signed with {algorithm}, which `CASignatureAlgorithms` leaves out"))
    }
}

fn has(list: &str, name: &str) -> bool {
    list.split(',').any(|listed| listed == name)
}
