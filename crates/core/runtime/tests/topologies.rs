//! Placement on large machines, each as the folder that Linux would show for it.

use std::collections::BTreeSet;
use std::fs;

use schwann_runtime::topology::{Cores, Topology};

/// The socket, node, last cache and physical core of each CPU.
type Layout = Vec<[usize; 4]>;

/// Two EPYC 7451: 24 cores each, in four nodes of two caches. The siblings follow all first
/// threads.
fn epyc() -> Layout {
    (0..96)
        .map(|cpu| cpu % 48)
        .map(|core| [core / 24, core / 6, core / 3, core])
        .collect()
}

/// Two sockets of 16 cores with one cache each, whose firmware numbers CPUs across the sockets in
/// turn.
fn interleaved() -> Layout {
    (0..64)
        .map(|cpu| [cpu % 2, cpu % 2, cpu % 2, cpu % 32])
        .collect()
}

/// Two sockets of 32 cores without siblings, eight to a cache.
fn plain() -> Layout {
    (0..64)
        .map(|cpu| [cpu / 32, cpu / 32, cpu / 8, cpu])
        .collect()
}

fn cores(list: &str) -> Cores {
    Cores::parse(list).unwrap()
}

fn topology(layout: &Layout, allowed: &str) -> Topology {
    let system = tempfile::tempdir().unwrap();
    for (cpu, place) in layout.iter().enumerate() {
        let files = [
            (format!("cpu/cpu{cpu}/topology/core_siblings_list"), 0),
            (format!("node/node{}/cpulist", place[1]), 1),
            (format!("cpu/cpu{cpu}/cache/index3/shared_cpu_list"), 2),
            (format!("cpu/cpu{cpu}/cache/index0/shared_cpu_list"), 3),
            (format!("cpu/cpu{cpu}/topology/thread_siblings_list"), 3),
        ];
        for (file, part) in files.map(|(file, part)| (system.path().join(file), part)) {
            let sharers: Cores = (0..layout.len())
                .filter(|&other| layout[other][part] == place[part])
                .collect();
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, format!("{sharers}\n")).unwrap();
        }
    }
    Topology::from_sysfs(system.path(), &cores(allowed))
}

fn split(topology: &Topology, parts: usize) -> Vec<String> {
    topology
        .split(parts)
        .unwrap()
        .iter()
        .map(ToString::to_string)
        .collect()
}

fn pick(topology: &Topology, free: &str, count: usize) -> String {
    topology.pick(&cores(free), count).unwrap().to_string()
}

#[test]
fn groups_follow_sockets_nodes_and_caches() {
    let epyc = topology(&epyc(), "0-95");
    assert_eq!(split(&epyc, 2), ["0-23,48-71", "24-47,72-95"]);
    assert_eq!(split(&epyc, 8)[1], "6-11,54-59");
    assert_eq!(split(&epyc, 16)[1], "3-5,51-53");
    assert_eq!(
        split(&topology(&plain(), "0-63"), 4),
        ["0-15", "16-31", "32-47", "48-63"]
    );
    let sockets = topology(&interleaved(), "0-63").split(2).unwrap();
    assert_eq!(
        sockets,
        [0, 1].map(|first| (first..64).step_by(2).collect())
    );
}

#[test]
fn any_split_gives_each_core_to_one_group_and_keeps_siblings_together() {
    for layout in [epyc(), interleaved(), plain()] {
        let topology = topology(&layout, &format!("0-{}", layout.len() - 1));
        let physical = |cpus: &[usize]| {
            cpus.iter()
                .map(|&cpu| layout[cpu][3])
                .collect::<BTreeSet<_>>()
                .len()
        };
        let all: Vec<usize> = (0..layout.len()).collect();
        for parts in 1..=layout.len() {
            let groups = topology.split(parts).unwrap();
            let sizes: BTreeSet<usize> = groups.iter().map(|group| group.len()).collect();
            assert!(groups.len() == parts && sizes.len() <= 2 && !sizes.contains(&0));
            assert_eq!(
                groups.iter().map(|group| group.len()).sum::<usize>(),
                all.len()
            );
            assert_eq!(
                *groups
                    .iter()
                    .flat_map(|group| group.to_vec())
                    .collect::<Cores>(),
                all
            );
            let apart = groups.iter().map(|group| physical(group)).sum::<usize>() == physical(&all);
            assert!(apart || parts > physical(&all));
        }
        assert_eq!(topology.split(layout.len() + 1), None);
    }
}

#[test]
fn a_claim_takes_physical_cores_that_are_close_together() {
    let epyc = topology(&epyc(), "0-95");
    assert_eq!(
        [3, 6, 24].map(|count| pick(&epyc, "0-95", count)),
        ["0-2", "0-5", "0-23"]
    );
    assert_eq!(pick(&epyc, "0-95", 50), "0-49");
    assert_eq!(
        pick(&topology(&interleaved(), "0-63"), "0-63", 4),
        "0,2,4,6"
    );
}

#[test]
fn a_claim_fills_gaps_and_avoids_the_siblings_of_others() {
    let plain = topology(&plain(), "0-63");
    assert_eq!(
        [2, 3, 32].map(|count| pick(&plain, "6-63", count)),
        ["6-7", "8-10", "32-63"]
    );
    assert_eq!(pick(&plain, "6-63", 16), "8-23");
    let interleaved = topology(&interleaved(), "0-63");
    assert_eq!(
        [1, 2, 3].map(|count| pick(&interleaved, "31-33,63", count)),
        ["31", "31,63", "31-32,63"]
    );
    assert_eq!(interleaved.pick(&cores("31-33,63"), 5), None);
}

#[test]
fn only_the_allowed_cores_count_and_a_silent_system_has_no_structure() {
    assert_eq!(
        split(&topology(&epyc(), "3,5,30,51"), 3),
        ["3,51", "5", "30"]
    );
    assert_eq!(
        split(
            &Topology::from_sysfs("/nowhere".as_ref(), &cores("3,5,8-9")),
            2
        ),
        ["3,5", "8-9"]
    );
}

#[test]
fn lists_are_read_as_linux_writes_them() {
    assert_eq!(cores(" 6, 0-3 ,2\n").to_string(), "0-3,6");
    assert_eq!(
        ["", "1,", "3-1", "-1", "a", "0-99999999999"].map(Cores::parse),
        [const { None }; 6]
    );
}

#[test]
fn a_run_has_a_thread_for_each_physical_core_but_two_on_a_lone_one() {
    let threads = |allowed| topology(&epyc(), allowed).useful_threads();
    assert_eq!(
        ["0-95", "0-3,48-51", "0,48", "0"].map(threads),
        [48, 4, 2, 1]
    );
}

#[test]
fn weights_are_spread_only_if_the_threads_need_several_nodes() {
    let spanned = |allowed, threads| topology(&plain(), allowed).spanned_nodes(threads);
    assert_eq!(spanned("0-63", 33), Some(cores("0,32")));
    assert_eq!(spanned("0-63", 32), None);
    assert_eq!(spanned("0-31", 64), None);
}
