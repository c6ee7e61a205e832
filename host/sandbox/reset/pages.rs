//! Finds the pages of a memory that a call has written, and puts their first contents back.
//!
//! A linear memory is a private mapping. A page that was never written is the file's or is absent,
//! and discarding a written one makes it so again. The first write to such a page is a page fault
//! on the thread that writes. So the pages that can differ are those that the kernel lists as
//! private, and that list can grow only when a thread that ran the instance has had a fault.

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt as _;
use std::sync::LazyLock;

use rustix::param::page_size;

use crate::sandbox::raw;

/// Written pages beyond this much are discarded after each call, and not copied.
const MAX_KEPT_BYTES: usize = 4 << 20;
/// A page fault costs about as much as copying this many pages.
const FAULT_COST: usize = 16;
/// A page that is written again within this many calls of being dropped is one that every call
/// writes and puts back itself, such as with a reference count.
const SOON: usize = 4;
/// Copying is cheaper than comparing, so only one reset in this many looks for idle pages.
const COMPARE_EVERY: usize = 8;
const BUSY_PATIENCE: usize = 8_192;

static PAGEMAP: LazyLock<Option<File>> = LazyLock::new(|| File::open("/proc/self/pagemap").ok());

/// This thread's page faults since it last asked, or `None` if the system does not count them.
pub fn new_faults() -> Option<u64> {
    thread_local!(static SEEN: Cell<u64> = const { Cell::new(0) });
    raw::thread_faults().map(|faults| faults.wrapping_sub(SEEN.replace(faults)))
}

pub struct Pages {
    /// Every private page, by offset.
    kept: Vec<Page>,
    /// The offsets that were dropped last, and how many calls ago.
    dropped: Vec<usize>,
    calls_since_drop: usize,
}

struct Page {
    offset: usize,
    /// `None` for zeros.
    first: Option<Box<[u8]>>,
    kind: Kind,
    /// Calls in a row that left it as it was.
    idle_calls: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Plain,
    Busy,
    /// The instance wrote it as it started, so discarding would lose its first contents.
    Pinned,
}

impl Pages {
    /// Takes the memory's contents as its first ones. Its first page must have been written.
    pub fn watch(memory: &mut [u8]) -> Option<Self> {
        let (size, mut kept) = (page_size(), Vec::new());
        raw::forbid_huge_pages(memory).ok()?;
        // This and the count of faults also prove that the system reports what the method depends on.
        let private = private_pages(memory).ok().filter(|private| private.first() == Some(&0))?;
        // Most are left over from the pool's last instance, and hold what the mapping would give.
        for offsets in private.chunks(256) {
            let copy = |&offset: &usize| Page::new(offset, &memory[offset..][..size], Kind::Pinned);
            let mut pinned: Vec<Page> = offsets.iter().map(copy).collect();
            let mut is_sound = discard_each(memory, offsets).is_ok();
            let faults = raw::thread_faults();
            pinned.retain(|page| !page.is_as_first(memory));
            is_sound &= raw::thread_faults() != faults && discard_each(memory, offsets).is_ok();
            pinned.iter().for_each(|page| page.put_back(memory, size));
            kept.append(&mut pinned);
            if !is_sound || kept.len() * size > MAX_KEPT_BYTES {
                return None;
            }
        }
        Some(Self { kept, dropped: Vec::new(), calls_since_drop: 0 })
    }

    pub fn restore(&mut self, memory: &mut [u8], has_faulted: bool) -> io::Result<()> {
        self.calls_since_drop += 1;
        if self.calls_since_drop.is_multiple_of(COMPARE_EVERY) {
            self.drop_idle(memory)?;
        }
        let size = page_size();
        self.kept.iter().for_each(|page| page.put_back(memory, size));
        if has_faulted { self.take_in_new(memory) } else { Ok(()) }
    }

    fn take_in_new(&mut self, memory: &mut [u8]) -> io::Result<()> {
        let (size, mut new) = (page_size(), private_pages(memory)?);
        new.retain(|offset| self.kept.binary_search_by_key(offset, |page| page.offset).is_err());
        if new.is_empty() {
            return Ok(());
        }
        discard_each(memory, &new)?;
        let room = (MAX_KEPT_BYTES / size).saturating_sub(self.kept.len());
        for &offset in new.iter().take(room) {
            let is_busy =
                self.calls_since_drop <= SOON && self.dropped.binary_search(&offset).is_ok();
            let now = &mut memory[offset..][..size];
            let page = Page::new(offset, now, if is_busy { Kind::Busy } else { Kind::Plain });
            // Written now, so that the next call has no fault and needs no search.
            now[0] = std::hint::black_box(now[0]);
            self.kept.push(page);
        }
        self.kept.sort_by_key(|page| page.offset);
        Ok(())
    }

    /// Idle pages go once copying them has cost what finding them again would.
    fn drop_idle(&mut self, memory: &mut [u8]) -> io::Result<()> {
        let mut idle_pages = 0;
        for page in self.kept.iter_mut().filter(|page| page.kind != Kind::Pinned) {
            let is_idle = page.is_as_first(memory);
            page.idle_calls = if is_idle { page.idle_calls + COMPARE_EVERY } else { 0 };
            idle_pages += usize::from(is_idle && page.kind == Kind::Plain);
        }
        let search_cost = 64 + memory.len() / (8 * page_size());
        let patience = FAULT_COST + search_cost / idle_pages.max(1);
        let is_idle = |page: &Page, calls: usize| {
            page.idle_calls > calls + if page.kind == Kind::Busy { BUSY_PATIENCE } else { 0 }
        };
        if !self.kept.iter().any(|page| is_idle(page, patience)) {
            return Ok(());
        }
        let idle = self.kept.extract_if(.., |page| is_idle(page, patience / 2));
        (self.dropped, self.calls_since_drop) = (idle.map(|page| page.offset).collect(), 0);
        discard_each(memory, &self.dropped)
    }
}

impl Page {
    fn new(offset: usize, now: &[u8], kind: Kind) -> Self {
        Self { offset, first: (!is_zero(now)).then(|| now.into()), kind, idle_calls: 0 }
    }

    fn is_as_first(&self, memory: &[u8]) -> bool {
        let now = &memory[self.offset..][..page_size()];
        self.first.as_ref().map_or_else(|| is_zero(now), |first| **first == *now)
    }

    fn put_back(&self, memory: &mut [u8], size: usize) {
        let now = &mut memory[self.offset..][..size];
        match &self.first {
            Some(first) => now.copy_from_slice(first),
            None => now.fill(0),
        }
    }
}

fn is_zero(page: &[u8]) -> bool {
    static ZEROS: [u8; 4 << 10] = [0; _];
    page.chunks(ZEROS.len()).all(|bytes| bytes == ZEROS)
}

fn discard_each(memory: &mut [u8], offsets: &[usize]) -> io::Result<()> {
    let size = page_size();
    let mut runs = offsets.chunk_by(|before, after| before + size == *after);
    runs.try_for_each(|run| raw::discard(&mut memory[run[0]..][..run.len() * size]))
}

/// The offsets of the pages that are in memory or swapped out, and are no file's.
fn private_pages(memory: &[u8]) -> io::Result<Vec<usize>> {
    const PRESENT_OR_SWAPPED: u64 = 0b11 << 62;
    const OF_A_FILE: u64 = 1 << 61;
    let (size, pagemap) = (page_size(), PAGEMAP.as_ref().ok_or(io::ErrorKind::Unsupported)?);
    let mut entries = vec![[0; 8]; memory.len() / size];
    pagemap
        .read_exact_at(entries.as_flattened_mut(), (memory.as_ptr().addr() / size * 8) as u64)?;
    let flags = entries.into_iter().map(u64::from_ne_bytes).enumerate();
    let private =
        flags.filter(|(_, flags)| flags & PRESENT_OR_SWAPPED != 0 && flags & OF_A_FILE == 0);
    Ok(private.map(|(number, _)| number * size).collect())
}
