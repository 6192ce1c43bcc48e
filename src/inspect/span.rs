//! A range of a file that is in memory or on disk. On disk, only one window of it is mapped at a time.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::{Deref, Range};
use std::sync::Mutex;

use memmap2::{Mmap, MmapOptions};
use object::{ReadCache, ReadRef};

use super::Damage;
use crate::util::lock;

/// The most bytes of a file on disk that are searched at once.
const WINDOW: u64 = 32 << 20;
/// The longest symbol name or search path that is read from a file on disk.
const LONGEST_STRING: u64 = 256 << 10;

/// An open file that several threads can read.
pub struct DiskFile {
    file: Mutex<File>,
    size: u64,
    window: u64,
}

impl DiskFile {
    pub fn new(file: File) -> io::Result<Self> {
        Ok(Self { size: file.metadata()?.len(), file: Mutex::new(file), window: WINDOW })
    }

    #[cfg(test)]
    pub fn with_window(self, window: u64) -> Self {
        Self { window, ..self }
    }
}

#[derive(Clone, Copy)]
enum Source<'data> {
    Memory(&'data [u8]),
    Disk(&'data DiskFile),
}

/// A range of bytes in a file. It holds no memory until it is viewed or read.
#[derive(Clone, Copy)]
pub struct Span<'data> {
    source: Source<'data>,
    /// Where it starts in the file.
    pub offset: u64,
    pub size: u64,
}

impl<'data> From<&'data [u8]> for Span<'data> {
    fn from(data: &'data [u8]) -> Self {
        Self { source: Source::Memory(data), offset: 0, size: data.len() as u64 }
    }
}

impl<'data> From<&'data DiskFile> for Span<'data> {
    fn from(file: &'data DiskFile) -> Self {
        Self { source: Source::Disk(file), offset: 0, size: file.size }
    }
}

impl<'data> Span<'data> {
    pub fn end(self) -> u64 {
        self.offset + self.size
    }

    /// `None` if that range runs past the end. An empty range may start anywhere, as in ELF files.
    pub fn part(self, start: u64, size: u64) -> Option<Self> {
        let part = self.after(start).first(size);
        (part.size == size).then_some(part)
    }

    /// The first `size` bytes, or all if there are fewer.
    pub fn first(self, size: u64) -> Self {
        Self { size: size.min(self.size), ..self }
    }

    /// All but the first `skipped` bytes.
    pub fn after(self, skipped: u64) -> Self {
        let skipped = skipped.min(self.size);
        Self { offset: self.offset + skipped, size: self.size - skipped, ..self }
    }

    /// As much of the start as may be searched at once.
    pub fn first_window(self) -> Self {
        match self.source {
            Source::Memory(_) => self,
            Source::Disk(file) => self.first(file.window),
        }
    }

    pub fn fits_one_window(self) -> bool {
        self.first_window().size == self.size
    }

    /// Windows that overlap so that each pattern of `pattern_size` bytes is whole in exactly one.
    pub fn windows(self, pattern_size: u64) -> impl Iterator<Item = Self> {
        let next = move |rest: &Self| {
            let step = rest.first_window().size.checked_sub(pattern_size - 1)?;
            (!rest.fits_one_window()).then(|| rest.after(step))
        };
        std::iter::successors(Some(self), next).map(Self::first_window)
    }

    /// The bytes. The memory that they take is freed when the view is dropped.
    pub fn view(self) -> Result<View<'data>, Damage> {
        match self.source {
            _ if self.size == 0 => Ok(View::Borrowed(&[])),
            Source::Memory(data) => {
                Ok(View::Borrowed(&data[self.offset as usize..self.end() as usize]))
            }
            Source::Disk(disk) => {
                let mut options = MmapOptions::new();
                options.offset(self.offset).len(self.size as usize);
                // SAFETY: the range is inside the file, and is only read. Truncating the file meanwhile ends the process.
                let mapped = unsafe { options.map(&*lock(&disk.file)) };
                mapped.map(View::Mapped).map_err(|error| Damage::unreadable(self.offset, error))
            }
        }
    }

    pub fn reader(self) -> Reader<'data> {
        Reader { span: self, position: 0 }
    }
}

/// The bytes of a [`Span`].
pub enum View<'data> {
    Borrowed(&'data [u8]),
    Mapped(Mmap),
}

impl Deref for View<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Borrowed(data) => data,
            Self::Mapped(data) => data,
        }
    }
}

/// Reads a [`Span`] as a stream.
pub struct Reader<'data> {
    span: Span<'data>,
    position: u64,
}

impl Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let next = self.span.after(self.position).first(buffer.len() as u64);
        let buffer = &mut buffer[..next.size as usize];
        match next.source {
            Source::Memory(data) => (&data[next.offset as usize..]).read_exact(buffer)?,
            Source::Disk(disk) => {
                let mut file = lock(&disk.file);
                file.seek(SeekFrom::Start(next.offset))?;
                file.read_exact(buffer)?;
            }
        }
        self.position += next.size;
        Ok(buffer.len())
    }
}

impl Seek for Reader<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(change) => self.span.size.checked_add_signed(change),
            SeekFrom::Current(change) => self.position.checked_add_signed(change),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

/// Gives the `object` crate the headers and tables of a large file, and keeps only those in memory.
pub struct Tables<'data>(ReadCache<Reader<'data>>);

impl<'data> Tables<'data> {
    pub fn of(file: Span<'data>) -> Self {
        Self(ReadCache::new(file.reader()))
    }
}

impl<'a> ReadRef<'a> for &'a Tables<'_> {
    fn len(self) -> Result<u64, ()> {
        self.0.len()
    }

    fn read_bytes_at(self, offset: u64, size: u64) -> Result<&'a [u8], ()> {
        self.0.read_bytes_at(offset, size)
    }

    fn read_bytes_at_until(self, range: Range<u64>, delimiter: u8) -> Result<&'a [u8], ()> {
        // `ReadCache` gives up after 4 KiB, and C++ names can be longer.
        self.0.read_bytes_at_until(range.clone(), delimiter).or_else(|()| {
            let size = range.end.saturating_sub(range.start).min(LONGEST_STRING);
            self.read_bytes_at(range.start, size)?.read_bytes_at_until(0..size, delimiter)
        })
    }
}
