//! All of the host's `unsafe` code. Each function is safe to call, for the reason given inside it.

#![allow(unsafe_code)]

use std::io;

use rustix::mm::{Advice, madvise};
use wasmtime::component::{Component, Linker, WasmList};
use wasmtime::{Module, Store};

use super::compile::Artifact;

/// Gives the linker any modules that were compiled apart from the component.
pub fn deserialize<T>(linker: &mut Linker<T>, artifact: &Artifact) -> wasmtime::Result<Component> {
    let engine = linker.engine().clone();
    // SAFETY: an `Artifact` comes only from our own compiler child, or from a cache entry that only
    // this user could write and whose checksum matched.
    unsafe {
        for (name, code) in artifact.modules() {
            linker.root().module(&name, &Module::deserialize(&engine, code)?)?;
        }
        Component::deserialize(&engine, artifact.component())
    }
}

/// The part of a guest's memory that `list` covers. The component API lends it only for reading.
pub fn writable<'a, T>(list: &WasmList<u8>, store: &'a mut Store<T>) -> &'a mut [u8] {
    let bytes = list.as_le_slice(&*store);
    let (address, length) = (bytes.as_ptr().addr(), bytes.len());
    // SAFETY: wasmtime has just checked that these bytes lie in a linear memory of this store,
    // which is a writable mapping outside Rust's allocations, and which it lends for writing in
    // `Memory::data_mut` under the same terms. Shared memories are disabled, so while the store is
    // borrowed no guest runs, the memory cannot move, and nothing else refers to it.
    unsafe {
        std::slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(address), length)
    }
}

/// Gives whole pages back to the system. They then read as they did when they were mapped.
#[cfg(target_os = "linux")]
pub fn discard(pages: &mut [u8]) -> io::Result<()> {
    advise(pages, Advice::LinuxDontNeed)
}

/// Keeps the kernel from making these pages writable in the background, as it merges them.
#[cfg(target_os = "linux")]
pub fn forbid_huge_pages(pages: &mut [u8]) -> io::Result<()> {
    match advise(pages, Advice::LinuxNoHugepage) {
        // A kernel that has no huge pages does not know the advice.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
        result => result,
    }
}

#[cfg(not(target_os = "linux"))]
pub use {unsupported as discard, unsupported as forbid_huge_pages};

#[cfg(not(target_os = "linux"))]
pub fn unsupported(_: &mut [u8]) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
fn advise(pages: &mut [u8], advice: Advice) -> io::Result<()> {
    if !pages.len().is_multiple_of(rustix::param::page_size()) {
        return Err(io::Error::other("not whole pages"));
    }
    // SAFETY: the kernel refuses a start inside a page, and the length is whole pages, so only these
    // bytes are affected. Both kinds of advice at most change their values, as their borrower may.
    Ok(unsafe { madvise(pages.as_mut_ptr().cast(), pages.len(), advice) }?)
}

/// How many page faults this thread has ever had, where the system says.
pub fn thread_faults() -> Option<u64> {
    #[cfg(target_os = "linux")]
    {
        // SAFETY: `rusage` is plain integers, and the kernel writes only within the one it is given.
        let (failed, usage) = unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            (libc::getrusage(libc::RUSAGE_THREAD, &mut usage), usage)
        };
        (failed == 0).then(|| (usage.ru_minflt as u64).wrapping_add(usage.ru_majflt as u64))
    }
    #[cfg(not(target_os = "linux"))]
    None
}

pub fn disable_huge_pages() {
    // SAFETY: it takes integers, and changes only the size of the pages that back memory.
    #[cfg(target_os = "linux")]
    unsafe {
        libc::prctl(libc::PR_SET_THP_DISABLE, 1_usize, 0_usize, 0_usize, 0_usize)
    };
}

pub fn physical_pages() -> Option<usize> {
    // SAFETY: it takes and returns an integer.
    usize::try_from(unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) }).ok()
}
