//! How a clone has its mark from its first moment. `govc vm.clone -annotation` annotates in a second call, so a kill
//! could leave a machine that is nobody's. A clone is therefore made in folders whose names spell the mark, such as
//! `NAME.kpush-new/=a~b~1`, and is moved out of them once it is annotated.

const SUFFIX: &str = ".kpush-new";

/// A name in vCenter has at most 80 characters. The first is `=`, so that no piece of a mark can be `..`.
const PIECE: usize = 79;

/// The name of the outermost folder.
pub fn outermost(machine: &str) -> String {
    format!("{machine}{SUFFIX}")
}

/// The names of the folders, from the outermost in.
pub fn folders(machine: &str, mark: &str) -> Vec<String> {
    let spelt = mark.replace('/', "~");
    let pieces = spelt.as_bytes().chunks(PIECE).map(|piece| format!("={}", String::from_utf8_lossy(piece)));
    [outermost(machine)].into_iter().chain(pieces).collect()
}

/// If a machine's path leads through such folders: the path of the folder that they are in, and the mark.
pub fn read(path: &str) -> Option<(&str, String)> {
    let (folder, machine) = path.rsplit_once('/')?;
    let (home, spelt) = folder.rsplit_once(&format!("/{}/=", outermost(machine)))?;
    Some((home, spelt.replace("/=", "").replace('~', "/")))
}
