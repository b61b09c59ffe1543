//! Every name that appears in a host's folder, however briefly. The kernel keeps them until they are asked for.

use std::collections::BTreeSet;
use std::fs;
use std::os::fd::OwnedFd;

use super::lab::{Host, Lab};

pub struct Arrivals(OwnedFd);

impl Arrivals {
    /// It lasts until the host's next boot.
    pub fn start(lab: &Lab, host: &Host, folder: &str) -> Self {
        let record = fs::read_to_string(lab.folder.join("hosts").join(&host.name).join("init.pid"));
        let record = record.expect("a host that is on");
        Self(kernel::watch(&format!("/proc/{}/root{folder}", record.split(' ').next().expect("its first process"))))
    }

    pub fn finish(self) -> BTreeSet<String> {
        kernel::names(&self.0)
    }
}

#[cfg(target_os = "linux")]
mod kernel {
    use std::mem::MaybeUninit;

    use rustix::fs::inotify::{self, CreateFlags, Reader, WatchFlags};
    use rustix::io::Errno;

    use super::{BTreeSet, OwnedFd};

    pub fn watch(path: &str) -> OwnedFd {
        let queue = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).expect("an inotify queue");
        inotify::add_watch(&queue, path, WatchFlags::CREATE | WatchFlags::MOVED_TO).expect("a watched folder");
        queue
    }

    pub fn names(queue: &OwnedFd) -> BTreeSet<String> {
        let (mut buffer, mut names) = ([MaybeUninit::uninit(); 4096], BTreeSet::new());
        let mut reader = Reader::new(queue, &mut buffer);
        loop {
            match reader.next() {
                Ok(event) => {
                    names.insert(event.file_name().expect("a folder that stayed").to_string_lossy().into_owned())
                }
                Err(Errno::AGAIN) => return names,
                Err(error) => panic!("cannot read what has arrived: {error}"),
            };
        }
    }
}

/// Elsewhere the scenarios compile, and are all skipped.
#[cfg(not(target_os = "linux"))]
mod kernel {
    use super::{BTreeSet, OwnedFd};

    pub fn watch(_: &str) -> OwnedFd {
        unreachable!("the lab needs Linux")
    }

    pub fn names(_: &OwnedFd) -> BTreeSet<String> {
        unreachable!("the lab needs Linux")
    }
}
