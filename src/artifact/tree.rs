//! The file tree that tar archives, or an image's layers, would make if they were unpacked.
//!
//! It exists only in memory. Every path and link is resolved inside it, with `..` stopping at its
//! root, so no member can name anything on this machine.

use std::collections::BTreeMap;

/// As many as Linux follows.
const MOST_LINKS: usize = 40;

/// Where a file's bytes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Member {
    pub layer: usize,
    pub index: usize,
}

#[derive(Clone, Debug)]
pub enum Node {
    File(Member),
    Symlink(String),
    Folder,
    /// A device or a pipe, which still hides what was there.
    Other,
}

/// Paths have no leading slash. Each node has the layer that put it there.
#[derive(Default)]
pub struct Tree(BTreeMap<String, (usize, Node)>);

impl Tree {
    pub fn add(&mut self, layer: usize, path: &str, node: Node) {
        let Some(path) = self.place(path) else { return };
        if !matches!(node, Node::Folder) {
            self.remove_below(&path, usize::MAX);
        }
        self.0.insert(path, (layer, node));
    }

    /// The link keeps the content that its target has now, whatever a later layer does.
    pub fn add_hard_link(&mut self, layer: usize, path: &str, target: &str) {
        let target = self.place(target).and_then(|target| self.0.get(&target));
        let node = target.map_or(Node::Other, |(_, node)| node.clone());
        self.add(layer, path, node);
    }

    /// Applies `path` if it is a whiteout, and says whether it was. It hides lower layers only.
    pub fn white_out(&mut self, layer: usize, path: &str) -> bool {
        let (folder, name) = split(path);
        let Some(hidden) = name.strip_prefix(".wh.") else {
            return false;
        };
        if hidden == ".wh..opq" {
            if let Some(folder) = self.resolve(folder) {
                self.remove_below(&folder, layer);
            }
        } else if let Some(path) = self.place(&format!("{folder}/{hidden}")) {
            self.remove_below(&path, layer);
            if self.0.get(&path).is_some_and(|(from, _)| *from < layer) {
                self.0.remove(&path);
            }
        }
        true
    }

    /// The regular file that `path` leads to.
    pub fn file(&self, path: &str) -> Option<Member> {
        match self.0.get(&self.resolve(path)?) {
            Some((_, Node::File(member))) => Some(*member),
            _ => None,
        }
    }

    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// `path` with every link followed, or nothing if they loop.
    pub fn resolve(&self, path: &str) -> Option<String> {
        let mut ahead: Vec<&str> = path.rsplit('/').collect();
        let (mut here, mut links) = (String::new(), 0);
        while let Some(name) = ahead.pop() {
            match name {
                "" | "." => {}
                ".." => here.truncate(here.rfind('/').unwrap_or(0)),
                _ => {
                    let next = join(&here, name);
                    let Some((_, Node::Symlink(target))) = self.0.get(&next) else {
                        here = next;
                        continue;
                    };
                    links += 1;
                    if links > MOST_LINKS {
                        return None;
                    }
                    if target.starts_with('/') {
                        here.clear();
                    }
                    ahead.extend(target.rsplit('/'));
                }
            }
        }
        Some(here)
    }

    /// Where an entry of this name goes: links are followed in its folder, but not at its end.
    fn place(&self, path: &str) -> Option<String> {
        match split(path) {
            (_, "" | "." | "..") => None,
            (folder, name) => Some(join(&self.resolve(folder)?, name)),
        }
    }

    fn remove_below(&mut self, folder: &str, older_than: usize) {
        let prefix = join(folder, "");
        let doomed: Vec<String> = (self.0.range(prefix.clone()..))
            .take_while(|(path, _)| path.starts_with(&prefix))
            .filter(|(_, (layer, _))| *layer < older_than)
            .map(|(path, _)| path.clone())
            .collect();
        for path in doomed {
            self.0.remove(&path);
        }
    }
}

fn split(path: &str) -> (&str, &str) {
    let path = path.trim_end_matches('/');
    path.rsplit_once('/').unwrap_or(("", path))
}

fn join(folder: &str, name: &str) -> String {
    if folder.is_empty() { name.to_owned() } else { format!("{folder}/{name}") }
}
