//! The file tree that tar archives, or an image's layers, would make if they were unpacked.
//!
//! It exists only in memory. Every path and link is resolved inside it, with `..` stopping at its
//! root, so no member can name anything on this machine.

use std::collections::BTreeMap;

/// The most symbolic links that are followed in one path, which is also Linux's limit.
const MAX_LINKS: usize = 40;

/// Locates a file's content: the layer that holds it, and its position among that layer's members.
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
    /// A device or a pipe. It has no content, but still hides a lower layer's file at the same path.
    Other,
}

/// Maps each path, without a leading slash, to the layer that added it and what it is.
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

    /// Adds a hard link. It keeps the content that its target has now, even if a later layer replaces the target.
    pub fn add_hard_link(&mut self, layer: usize, path: &str, target: &str) {
        let target = self.place(target).and_then(|target| self.0.get(&target));
        let node = target.map_or(Node::Other, |(_, node)| node.clone());
        self.add(layer, path, node);
    }

    /// Applies `path` if it is a whiteout, the marker by which an image layer deletes files of lower layers, and
    /// returns whether it was one.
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

    /// Returns `path` with every symbolic link followed, or `None` if the links form a loop.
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
                    if links > MAX_LINKS {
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

    /// Returns where an entry named `path` belongs. Links are followed in its parent folders, but not in its last
    /// component.
    fn place(&self, path: &str) -> Option<String> {
        match split(path) {
            (_, "" | "." | "..") => None,
            (folder, name) => Some(join(&self.resolve(folder)?, name)),
        }
    }

    fn remove_below(&mut self, folder: &str, older_than: usize) {
        let prefix = join(folder, "");
        let removed: Vec<String> = (self.0.range(prefix.clone()..))
            .take_while(|(path, _)| path.starts_with(&prefix))
            .filter(|(_, (layer, _))| *layer < older_than)
            .map(|(path, _)| path.clone())
            .collect();
        for path in removed {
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
