//! `[backup]`: who can decrypt the cluster's backups.

use serde::Serialize;

use super::keys::section;
use super::parsers::distinct;
use super::reader::Node;
use super::rules::list;

section! {
    #[derive(Clone, Debug, PartialEq, Eq, Serialize)]
    pub struct Backup {
        recipients: Vec<String> =
            list("age or SSH public keys to encrypt to, or files of them", |text| Ok(text.to_owned()))
                .map(distinct)
                .only_if(has_no_private_key),
    }
}

fn has_no_private_key(node: &Node) -> bool {
    let is_private = |text: &str| text.contains("AGE-SECRET-KEY") || text.contains("PRIVATE KEY");
    let found = node.items().iter().filter_map(|item| item.value().as_str()).any(is_private);
    if found {
        node.refuse_unquoted("a private key never goes into the inventory", "list its public key");
    }
    !found
}
