//! Damages tar archives at each of their levels: a member's content, the list of members, a header, or the raw bytes.
//! A damaged header gets a correct checksum, so that the reader believes it.

use tar::{EntryType, Header};

use super::Damage;

/// A member's name and content.
pub type Member = (String, Vec<u8>);

/// The members of a sound archive.
pub fn members(archive: &[u8]) -> Vec<Member> {
    let mut reader = tar::Archive::new(archive);
    let member = |entry: tar::Entry<'_, &[u8]>| {
        let content = &archive[entry.raw_file_position() as usize..][..entry.size() as usize];
        (String::from_utf8(entry.path_bytes().into_owned()).unwrap(), content.to_vec())
    };
    reader.entries().unwrap().map(Result::unwrap).map(member).collect()
}

/// An archive of `members`. `change` gets each member's index and header before its checksum is set.
pub fn pack(members: &[Member], change: impl Fn(usize, &mut Header)) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (index, (name, content)) in members.iter().enumerate() {
        let mut header = Header::new_gnu();
        header.set_path(name).unwrap();
        header.set_size(content.len() as u64);
        change(index, &mut header);
        header.set_cksum();
        archive.append(&header, &content[..]).unwrap();
    }
    archive.into_inner().unwrap()
}

/// Makes the header say that its content comes after a hole of this many zeros, which are not in the archive.
pub fn make_sparse(header: &mut Header, hole: u64) {
    let size = header.entry_size().unwrap();
    header.set_entry_type(EntryType::GNUSparse);
    let gnu = header.as_gnu_mut().unwrap();
    gnu.sparse[0].set_offset(hole);
    gnu.sparse[0].set_length(size);
    gnu.set_real_size(hole + size);
}

/// A damaged archive of `members`. After a member's content has changed, `mend` mostly gets the members and that one's
/// index, to bring the format's digests up to date.
pub fn damaged(damage: &Damage, mut members: Vec<Member>, mend: impl Fn(&mut [Member], usize)) -> Vec<u8> {
    let (victim, other) = (damage.choose(3, members.len()), damage.choose(4, members.len()));
    match damage.choose(5, 12) {
        _ if damage.is_none() => {}
        0..=4 => {
            members[victim].1 = damage.apply(&members[victim].1);
            if damage.choose(6, 5) > 0 {
                mend(&mut members, victim);
            }
        }
        5 => drop(members.remove(victim)),
        6 => members.insert(other, members[victim].clone()),
        7 => members.swap(victim, other),
        8..=10 => {
            return pack(&members, |index, header| {
                if index == victim {
                    damage_header(damage, header);
                }
            });
        }
        _ => return damage.apply(pack(&members, |_, _| ())),
    }
    pack(&members, |_, _| ())
}

fn damage_header(damage: &Damage, header: &mut Header) {
    let size = header.entry_size().unwrap();
    let sizes = [0, 32, size + 1, size + 512, (4 << 20) + 32, (1 << 62) + 32, u64::MAX - 1023, u64::MAX];
    match damage.choose(6, 4) {
        0 => header.set_size(sizes[damage.choose(7, 8)]),
        1 => header.set_entry_type(EntryType::new(b"125LKxgS"[damage.choose(7, 8)])),
        2 => make_sparse(header, 512 << damage.choose(7, 53)),
        _ => {
            let mut bytes = damage.apply(header.as_bytes());
            bytes.resize(512, 0);
            header.as_mut_bytes().copy_from_slice(&bytes);
        }
    }
}
