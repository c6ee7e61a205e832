//! How much this machine lets the host have.

use std::fs::read_to_string;
use std::path::Path;

use crate::sandbox::raw;

/// For a system that will not say.
const USUAL_MEMORY: usize = 4 << 30;
const USUAL_MAPPINGS: usize = 65_530;

/// The machine's memory, or the lowest limit of this process's control groups.
pub fn memory() -> usize {
    let physical = raw::physical_pages()
        .map_or(USUAL_MEMORY, |pages| pages.saturating_mul(rustix::param::page_size()));
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    group_limit(Path::new("/sys/fs/cgroup"), &groups).map_or(physical, |most| most.min(physical))
}

fn group_limit(root: &Path, groups: &str) -> Option<usize> {
    let limits = groups.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (root, files) = match controllers {
            "" => (root.to_owned(), &["memory.max", "memory.high"][..]),
            "memory" => (root.join("memory"), &["memory.limit_in_bytes"][..]),
            _ => return None,
        };
        // A container sees its own group as the root, whatever path is listed.
        let folders = Path::new(group).ancestors().map(|group| root.join(group));
        let files = folders.flat_map(|folder| files.iter().map(move |file| folder.join(file)));
        files.filter_map(|file| number_in(&file)).min()
    });
    limits.min()
}

/// How many instances can exist at once, given the kernel's limit on a process's mappings. Each
/// takes up to seven, and a reload may keep a second pool for a while.
pub fn instances() -> usize {
    let mappings = number_in(Path::new("/proc/sys/vm/max_map_count")).unwrap_or(USUAL_MAPPINGS);
    // The upper end keeps two pools within the address space.
    (mappings.saturating_sub(8_000) / 14).clamp(16, 8_192)
}

fn number_in(file: &Path) -> Option<usize> {
    read_to_string(file).ok()?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_of_a_group_and_its_parents_counts() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("system.slice/memory.max", "700\n"),
            ("system.slice/caddis.service/memory.max", "max\n"),
            ("system.slice/caddis.service/memory.high", "900\n"),
            ("memory/memory.limit_in_bytes", "500\n"),
        ] {
            let file = root.path().join(file);
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, text).unwrap();
        }
        let limit = |groups| group_limit(root.path(), groups);
        assert_eq!(limit("0::/system.slice/caddis.service\n"), Some(700));
        assert_eq!(limit("5:cpu:/a\n4:memory:/docker/1234\n0::/\n"), Some(500));
        assert_eq!(limit("0::/user.slice\n"), None);
    }
}
