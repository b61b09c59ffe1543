//! A stand-in for an OIDC issuer, at the operator's seat. `openssl s_server` serves its discovery document and its key,
//! and the test signs the tokens. It has no sign-in flow.

use std::fs;
use std::time::{SystemTime, UNIX_EPOCH};

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair as _};
use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::json;

use super::background::Background;
use super::site::Site;
use super::wait;

pub const URL: &str = "https://203.0.113.1:5556";

pub struct IssuerStandIn {
    /// The certificate that its clients must trust.
    pub certificate: String,
    key: EcdsaKeyPair,
    _server: Background,
}

impl IssuerStandIn {
    pub fn start(site: &Site) -> Self {
        let tls = rcgen::generate_simple_self_signed(["203.0.113.1".to_owned()]).expect("a certificate");
        let key = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).expect("a key");
        // The public key is one byte for its form, and then the two coordinates.
        let [x, y] = [1..33, 33..65].map(|part| URL_SAFE_NO_PAD.encode(&key.public_key().as_ref()[part]));
        let keys = json!({ "keys": [{ "kty": "EC", "crv": "P-256", "alg": "ES256", "use": "sig", "x": x, "y": y }] });
        let discovery = json!({ "issuer": URL, "jwks_uri": format!("{URL}/keys") });
        let folder = site.lab.folder.join("issuer");
        fs::create_dir_all(folder.join("served/.well-known")).expect("a folder");
        for (name, text) in [
            ("server.pem", tls.cert.pem() + &tls.signing_key.serialize_pem()),
            ("served/keys", keys.to_string()),
            ("served/.well-known/openid-configuration", discovery.to_string()),
        ] {
            fs::write(folder.join(name), text).expect(name);
        }
        let mut command = site.lab.operator(1800, &site.home, "openssl");
        command.current_dir(folder.join("served"));
        let server = Background::start(command.args("s_server -WWW -accept 5556 -cert ../server.pem".split(' ')));
        wait::until("the issuer listens", || server.output().contains("ACCEPT").then_some(()).ok_or(server.errors()));
        Self { certificate: tls.cert.pem(), key, _server: server }
    }

    /// A token that lasts an hour.
    pub fn token(&self, subject: &str, audience: &str) -> String {
        let expiry = SystemTime::now().duration_since(UNIX_EPOCH).expect("the time").as_secs() + 3600;
        let parts = [json!({ "alg": "ES256" }), json!({ "iss": URL, "sub": subject, "aud": audience, "exp": expiry })];
        let signed = parts.map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let signature = self.key.sign(&SystemRandom::new(), signed.as_bytes()).expect("a signature");
        format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature))
    }
}
