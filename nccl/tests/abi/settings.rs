//! The variables of allfuse and of NCCL.

use std::ptr::null_mut;

use crate::support::*;

#[test]
fn a_bad_setting_is_named() {
    let init = |variable| {
        in_a_client(&[variable], || unsafe {
            assert_ne!(ncclCommInitAll(&mut null_mut(), 1, &99), ncclSuccess);
        })
    };
    let timeouts = ["0", "-1", "ten", "inf"].map(|value| ("ALLFUSE_TIMEOUT", value));
    let others =
        [("ALLFUSE_DEVICE", "tpu"), ("NCCL_P2P_LEVEL", "FAR"), ("NCCL_P2P_DISABLE", "yes")];
    for (name, value) in timeouts.into_iter().chain(others) {
        assert!(init((name, value)).contains(&format!("{name} is {value:?}")));
    }
    // The emulator does not stand in for a GPU that is missing.
    assert!(init(("ALLFUSE_DEVICE", "")).contains("no usable GPU"));
}

/// Emulated GPUs are joined by NVLink.
#[test]
fn nccls_variables_and_its_file_choose_the_transport() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("nccl.conf");
    std::fs::write(&file, "\u{feff}# NCCL_P2P_LEVEL=FAR\r\nNCCL_P2P_DISABLE = 1\r\n").unwrap();
    let in_file = ("NCCL_CONF_FILE", file.to_str().unwrap());
    for (variables, transport) in [
        (&[("NCCL_P2P_DISABLE", "1")][..], "unicast over in-process handles, through host memory"),
        (&[("NCCL_P2P_LEVEL", "loc")], "unicast over in-process handles, through host memory"),
        (&[in_file], "unicast over in-process handles, through host memory"),
        (&[in_file, ("NCCL_P2P_DISABLE", "0")], "multicast over in-process handles"),
        (&[("NCCL_P2P_LEVEL", "NVL")], "multicast over in-process handles"),
        (&[("NCCL_NVLS_ENABLE", "0")], "unicast over in-process handles"),
    ] {
        let variables = [variables, &[("NCCL_DEBUG", "INFO")]].concat();
        let errors = in_a_client(&variables, || drop(Comm::all(3)));
        assert!(errors.lines().filter(|line| line.ends_with(transport)).count() == 3, "{errors}");
    }
}

#[test]
fn nccl_comm_id_is_refused_by_name() {
    in_a_client(&[("NCCL_COMM_ID", "node0:29500")], || unsafe {
        let mut id = std::mem::zeroed();
        fails(ncclGetUniqueId(&mut id), ncclInvalidUsage, "NCCL_COMM_ID");
        fails(ncclCommInitRank(&mut null_mut(), 2, id, 0), ncclInvalidUsage, "NCCL_COMM_ID");
    });
}
