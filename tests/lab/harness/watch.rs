//! Every state that some objects pass through. Unlike polling, a watch misses none.

use std::collections::BTreeMap;

use serde_json::{Deserializer, Value};

use super::background::Background;
use super::kubectl::{Kubectl, text};
use super::wait;

/// The watched objects at one moment, by name.
pub type Moment = BTreeMap<String, Value>;

pub struct Watch(Background);

impl Watch {
    /// Returns once the watch has seen `count` objects.
    pub fn start(kubectl: &Kubectl<'_>, what: &str, count: usize) -> Self {
        let mut watch = Self(kubectl.background(&format!("get {what} --watch -o json")));
        watch.until(|moment| moment.len() == count);
        watch
    }

    /// Waits until the latest moment meets the condition, and returns all moments up to it.
    #[track_caller]
    pub fn until(&mut self, condition: impl Fn(&Moment) -> bool) -> Vec<Moment> {
        wait::until("the watch has caught up", || {
            self.0.assert_running();
            let moments = self.moments();
            match moments.last() {
                Some(latest) if condition(latest) => Ok(moments),
                latest => Err(format!("{latest:?}")),
            }
        })
    }

    fn moments(&self) -> Vec<Moment> {
        let (output, mut latest) = (self.0.output(), Moment::new());
        // The last object may be half written.
        let objects = Deserializer::from_str(&output).into_iter::<Value>().map_while(Result::ok);
        let advance = |object: Value| {
            latest.insert(text(&object, "/metadata/name").to_owned(), object);
            latest.clone()
        };
        objects.map(advance).collect()
    }
}
