//! `--broadcast`, which every command with a communicator takes. The emulator has both kinds.

use crate::support::{Folder, SAMPLE};

#[test]
fn each_command_uses_the_broadcast_that_it_is_given() {
    let folder = Folder::with_input(SAMPLE);
    // With fewer than three ranks, `auto` never prepares multicast.
    let shape = "--ranks 3 --hidden 64 --tokens 1 --pattern fused";
    for command in [
        "run in".into(),
        "check --ranks 2 --iterations 2".into(),
        format!("bench {shape} --pdl off"),
        format!("tune {shape} --out tuning"),
    ] {
        for kind in ["multicast", "unicast"] {
            let [said, _] = folder.succeeds(&format!("{command} --device cpu --broadcast {kind}"));
            assert!(said.contains(&format!("{kind} over")), "{command}: {said}");
        }
        folder.refuses(&format!("{command} --broadcast all"), &["auto, multicast, unicast"]);
    }
    // The last tuning was made without multicast.
    let bench = format!("bench {shape} --pdl off --device cpu --tuning tuning");
    folder.succeeds(&format!("{bench} --broadcast unicast"));
    folder.refuses(&format!("{bench} --broadcast auto"), &["other hardware", "unicast"]);
}
