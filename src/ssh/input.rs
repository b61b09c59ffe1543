//! A request's input, as the pieces in which it is sent. Only files are ever compressed, each by itself, so the size of
//! what crosses the network says nothing about a script's secrets.

use std::cell::RefCell;
use std::io::{self, SeekFrom};
use std::path::Path;

use bytes::Bytes;
use flate2::{Compress, Compression, FlushCompress, Status};
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt as _, TryStreamExt as _};
use tokio::fs::File;
use tokio::io::{AsyncReadExt as _, AsyncSeekExt as _};

use crate::error::{Error, Result};

const PLAIN_PIECE: usize = 256 << 10;
/// The host starts a process for each packed piece, so these are larger.
const PACKED_PIECE: usize = 1 << 20;
/// The width of the line with a packed piece's size. The host's `read` drops the spaces that pad it.
const SIZE_DIGITS: usize = 8;
/// This level brings Kubernetes' programs to a third. The next takes two thirds longer to save another 5%.
const LEVEL: Compression = Compression::new(2);
/// How many pieces of one file are compressed at once.
const AHEAD: usize = 3;
/// So many samples, of at most this size, tell whether a file is worth compressing.
const SAMPLES: u64 = 16;
const SAMPLE_SIZE: u64 = 16 << 10;

pub struct Input<'a> {
    /// INPUT-SIZE, as `serve.sh` reads it.
    pub size: String,
    pub pieces: BoxStream<'a, Result<Piece>>,
}

pub struct Piece {
    pub bytes: Bytes,
    /// How many bytes the script reads for it.
    pub stands_for: u64,
}

impl Piece {
    fn plain(bytes: Vec<u8>) -> Self {
        Self { stands_for: bytes.len() as u64, bytes: bytes.into() }
    }

    fn packed(plain: &[u8]) -> io::Result<Self> {
        // A new compressor and a growing buffer for each piece would leave hundreds of megabytes of holes in the heap.
        thread_local!(static GZIP: RefCell<Compress> = RefCell::new(Compress::new_gzip(LEVEL, 15)));
        // Deflate takes at most nine bits for a byte.
        let mut bytes = Vec::with_capacity(plain.len() + plain.len() / 8 + 1024);
        bytes.resize(SIZE_DIGITS, b' ');
        bytes.push(b'\n');
        let status = GZIP.with_borrow_mut(|gzip| {
            gzip.reset();
            gzip.compress_vec(plain, &mut bytes, FlushCompress::Finish)
        })?;
        if status != Status::StreamEnd {
            return Err(io::Error::other("a piece grew when it was compressed"));
        }
        let size = format!("{:SIZE_DIGITS$}", bytes.len() - SIZE_DIGITS - 1);
        bytes[..SIZE_DIGITS].copy_from_slice(size.as_bytes());
        Ok(Self { bytes: bytes.into(), stands_for: plain.len() as u64 })
    }
}

impl<'a> Input<'a> {
    pub fn of(bytes: &'a [u8]) -> Self {
        let pieces = bytes.chunks(PLAIN_PIECE).map(|piece| Ok(Piece::plain(piece.to_vec())));
        Self { size: bytes.len().to_string(), pieces: stream::iter(pieces).boxed() }
    }

    /// A file from `offset` on, which is compressed on its way if `packs`, unless that would gain little.
    pub async fn of_file(path: &'a Path, offset: u64, packs: bool) -> Result<Self> {
        let unreadable = move |error: io::Error| {
            Error::failed(format!("cannot read {}", path.display())).evidence(error.to_string())
        };
        let mut file = File::open(path).await.map_err(unreadable)?;
        let size = file.metadata().await.map_err(unreadable)?.len().saturating_sub(offset);
        let packs = packs && size > 0 && shrinks(&mut file, offset, size).await.map_err(unreadable)?;
        file.seek(SeekFrom::Start(offset)).await.map_err(unreadable)?;
        if !packs {
            let pieces = read(file, size, PLAIN_PIECE).map_ok(Piece::plain);
            return Ok(Self { size: size.to_string(), pieces: pieces.map_err(unreadable).boxed() });
        }
        let pack = async |plain: Vec<u8>| tokio::task::spawn_blocking(move || Piece::packed(&plain)).await?;
        let end = Piece { bytes: Bytes::from_static(b"0\n"), stands_for: 0 };
        let pieces = read(file, size, PACKED_PIECE).map_ok(pack).try_buffered(AHEAD).chain(stream::iter([Ok(end)]));
        Ok(Self { size: "packed".to_owned(), pieces: pieces.map_err(unreadable).boxed() })
    }
}

/// Whether samples from all over these bytes shrink by a tenth. Those of an image with compressed layers do not, and
/// packing it again would only slow its upload.
async fn shrinks(file: &mut File, offset: u64, size: u64) -> io::Result<bool> {
    let (stride, mut samples) = (size.div_ceil(SAMPLES), Vec::new());
    for number in 0..SAMPLES {
        file.seek(SeekFrom::Start(offset + number * stride)).await?;
        file.take(SAMPLE_SIZE.min(stride)).read_to_end(&mut samples).await?;
    }
    Ok(Piece::packed(&samples)?.bytes.len() * 10 < samples.len() * 9)
}

/// Exactly `size` bytes of the file, or an error.
fn read(file: File, size: u64, piece: usize) -> impl Stream<Item = io::Result<Vec<u8>>> {
    stream::try_unfold((file, size), move |(mut file, left)| async move {
        if left == 0 {
            return Ok(None);
        }
        let mut bytes = vec![0; left.min(piece as u64) as usize];
        let read = file.read_exact(&mut bytes).await?;
        Ok(Some((bytes, (file, left - read as u64))))
    })
}
