//! Runs the operator's govc, and reads objects of vCenter through it. What differs between its releases ends here.

use std::collections::BTreeMap;

use serde_json::{Deserializer, Value};

use crate::error::{Error, Result};
use crate::passwords;
use crate::program::{PATIENCE, Purpose};
use crate::provider::tool::Tool;

/// The most objects that one process is asked for, which keeps what it prints far below the limit.
const BATCH: usize = 200;

/// The objects that were asked for, and all that lie above them, by references such as `VirtualMachine:vm-7`.
#[derive(Default)]
pub struct Objects(pub BTreeMap<String, Object>);

/// An object's properties, by their names in the API. Within their values, keys are in lower case.
pub type Object = BTreeMap<String, Value>;

impl Objects {
    /// The references and names from below the root down to this object.
    pub fn ancestry(&self, start: &str) -> Vec<(&str, &str)> {
        let above = |(_, object): &(&String, &Object)| self.0.get_key_value(&reference(object.get("parent")?));
        let upward = std::iter::successors(self.0.get_key_value(start), above);
        let named = upward.map(|(key, object)| (key.as_str(), object.get("name").and_then(Value::as_str)));
        let mut chain = Vec::from_iter(named.map(|(key, name)| (key, name.unwrap_or_default())));
        // The root has no place in paths. A machine in a vApp has no parent, and is all that there is.
        if chain.len() > 1 {
            chain.pop();
        }
        chain.reverse();
        chain
    }

    pub fn path(&self, reference: &str) -> String {
        self.ancestry(reference).iter().map(|(_, name)| format!("/{name}")).collect()
    }
}

pub struct Govc<'a>(pub &'a Tool<'a>);

impl<'a> Govc<'a> {
    pub fn new(tool: &'a Tool<'a>) -> Result<Self> {
        let url = tool.variable("GOVC_URL").ok_or_else(|| {
            Error::input("GOVC_URL is not set")
                .help("export it with GOVC_USERNAME and GOVC_PASSWORD, as govc takes them")
        })?;
        // govc would take a part of such a password for a host or a port, and quote that part, which nothing could hide.
        let is_plain = |password: &str| {
            let is_escape = |rest: &str| rest.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
            !password.contains(['/', '?', '#']) && password.split('%').skip(1).all(is_escape)
        };
        if !passwords::in_url(&url).is_none_or(is_plain) {
            return Err(Error::input("the password in GOVC_URL has a character that a URL cannot hold")
                .help("move the password to GOVC_PASSWORD"));
        }
        Ok(Self(tool))
    }

    pub async fn tell(&self, words: &[&str]) -> Result<()> {
        self.0.tell(&[&["govc"], words].concat(), &[], "").await.map_err(|error| naming(error, words))
    }

    async fn ask(&self, words: &[&str], input: &str) -> Result<String> {
        let printed = self.0.run(Purpose::Output(input), PATIENCE, &[&["govc"], words].concat(), &[]).await;
        Ok(String::from_utf8_lossy(&printed.map_err(|error| naming(error, words))?).into_owned())
    }

    /// Changes a machine, and gives it this user data. Before 0.27, govc takes a value only on its command line.
    pub async fn change(&self, flags: &[&str], user_data: &str) -> Result<()> {
        let help = self.ask(&["vm.change", "-h"], "").await?;
        let (flag, input) = match help.lines().any(|line| line.trim_start().starts_with("-f=")) {
            true => ("-f=guestinfo.userdata=/dev/stdin".to_owned(), user_data),
            false => (format!("-e=guestinfo.userdata={user_data}"), ""),
        };
        let words = [&["govc", "vm.change", &flag], flags].concat();
        self.0.tell(&words, &[], input).await.map_err(|error| naming(error, &words[1..]))
    }

    /// The path of the folder that new machines go into.
    pub async fn home(&self) -> Result<String> {
        let folder = self.0.variable("GOVC_FOLDER").unwrap_or_else(|| "./vm".to_owned());
        let help =
            "check GOVC_DATACENTER, and that GOVC_FOLDER is the whole path of one folder, such as /dc1/vm/kubernetes";
        let printed = self.ask(&["folder.info", "-json", "--", &folder], "").await.map_err(|error| error.help(help))?;
        let [found] = items(&normal(self.0.parse("govc", printed.as_bytes())?)["folders"])
            .to_vec()
            .try_into()
            .map_err(|all: Vec<Value>| Error::failed(format!("{} folders fit GOVC_FOLDER", all.len())).help(help))?;
        let found = reference(&found["self"]);
        Ok(self.collect(&[&found], &[]).await?.path(&found))
    }

    /// The machines and folders whose names begin with `prefix`. All of vCenter is searched, so that a machine that
    /// someone has moved, or a changed GOVC_FOLDER, makes no machine seem gone.
    pub async fn search(&self, prefix: &str, properties: &[&str]) -> Result<Objects> {
        let pattern = format!("-name={}*", literal(prefix));
        let mut tries = 3;
        loop {
            let found = self.ask(&["find", "-i", "-type=m", "-type=f", &pattern, "/"], "").await?;
            // A machine that is deleted between the two questions fails the second.
            match self.collect(&Vec::from_iter(found.lines()), properties).await {
                Err(_) if tries > 1 => tries -= 1,
                result => return result,
            }
        }
    }

    /// The references of the machines in the folder that has this path, at any depth.
    pub async fn machines_in(&self, folder: &str) -> Result<Vec<String>> {
        let found = self.ask(&["find", "-i", "-type=m", &literal(folder)], "").await?;
        Ok(found.lines().map(str::to_owned).collect())
    }

    async fn collect(&self, references: &[&str], properties: &[&str]) -> Result<Objects> {
        let mut objects = Objects::default();
        for batch in references.chunks(BATCH) {
            // Beside a request of our own, `-type` only makes govc say which object each answer is about.
            let printed = self.ask(&["object.collect", "-json", "-type=m", "-R=-"], &filter(batch, properties)).await?;
            for update in Deserializer::from_str(&printed).into_iter() {
                let update = normal(update.map_err(|error| Error::failed(format!("govc prints no JSON: {error}")))?);
                let changes = items(&update["changeset"]).iter().filter(|change| !change["val"].is_null());
                let values =
                    changes.filter_map(|change| Some((change["name"].as_str()?.into(), change["val"].clone())));
                objects.0.entry(reference(&update["obj"])).or_default().extend(values);
            }
        }
        match references.iter().find(|asked| !objects.0.get(**asked).is_some_and(|object| object.contains_key("name")))
        {
            Some(missing) => Err(Error::failed(format!("govc finds {missing}, and cannot read it"))),
            None => Ok(objects),
        }
    }
}

/// Says in an error which of govc's commands it was.
fn naming(mut error: Error, words: &[&str]) -> Error {
    error.message = error.message.replacen("govc", &format!("govc {}", words[0]), 1);
    error
}

/// A request for these objects and their parents, and theirs. govc's own commands would read either every machine in
/// vCenter, or each of ours with several requests.
fn filter(references: &[&str], properties: &[&str]) -> String {
    let upward = "<selectSet xsi:type=\"TraversalSpec\"><name>up</name><type>ManagedEntity</type><path>parent</path>\
                  <skip>false</skip><selectSet><name>up</name></selectSet></selectSet>";
    let objects = references.iter().filter_map(|reference| reference.split_once(':'));
    let objects = objects.map(|(kind, id)| format!("<objectSet><obj type=\"{kind}\">{id}</obj>{upward}</objectSet>"));
    let properties = ["name", "parent"].iter().chain(properties).map(|name| format!("<pathSet>{name}</pathSet>"));
    let request = include_str!("filter.xml").replace("@PROPERTIES@", &String::from_iter(properties));
    request.replace("@OBJECTS@", &String::from_iter(objects))
}

/// Evens out govc's releases: older ones begin each key with a capital, and newer ones wrap some values with their type.
fn normal(value: Value) -> Value {
    match value {
        Value::Object(mut table) => match table.remove("_value") {
            Some(wrapped) => normal(wrapped),
            None => table.into_iter().map(|(key, value)| (key.to_lowercase(), normal(value))).collect(),
        },
        Value::Array(list) => list.into_iter().map(normal).collect(),
        other => other,
    }
}

/// A list's items. One that is a whole property comes inside a table, under the name of its items' type.
pub fn items(list: &Value) -> &[Value] {
    let inner = list.as_object().and_then(|table| table.values().find_map(Value::as_array));
    list.as_array().or(inner).map_or(&[], Vec::as_slice)
}

fn reference(value: &Value) -> String {
    ["type", "value"].map(|key| value[key].as_str().unwrap_or_default()).join(":")
}

/// govc takes names and paths for patterns. This one matches only `text`.
pub fn literal(text: &str) -> String {
    text.chars().flat_map(|next| "\\*?[".contains(next).then_some('\\').into_iter().chain([next])).collect()
}
