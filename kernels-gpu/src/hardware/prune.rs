//! Takes out of a kernel the code that its constants make unreachable.
//!
//! The assembler would drop it too, but most of a kernel's text is stages that it was not loaded
//! for, and those would take most of the assembler's time.

use alloc::collections::BTreeMap;
use alloc::string::String;
use alloc::vec::Vec;
use alloc::{format, vec};

/// The prefix of the compiler's labels. A label in inline PTX has another, and can be ignored because
/// a branch to it never leaves the basic block.
const LABEL: &str = "$L";

/// Returns the lines of a kernel that can be reached from its start.
///
/// `body` has a statement on each line, or a whole piece of inline PTX, and lacks its closing brace.
pub(super) fn prune(body: &str) -> String {
    let lines = Vec::from_iter(body.lines());
    let known = known_registers(&lines);
    let labels = lines.iter().zip(0..).filter_map(|(line, at)| Some((line.strip_suffix(':')?, at)));
    let labels = BTreeMap::from_iter(labels);

    let mut kept: Vec<Option<String>> = vec![None; lines.len()];
    let mut reached = vec![0_usize];
    while let Some(at) = reached.pop() {
        let Some(line @ None) = kept.get_mut(at) else { continue };
        let (text, target, goes_on) = match branch(lines[at], &known) {
            Some((target, Some(true))) => (format!("bra.uni {target};\n"), Some(target), false),
            Some((_, Some(false))) => (String::new(), None, true),
            Some((target, None)) => (format!("{}\n", lines[at]), Some(target), true),
            None => (format!("{}\n", lines[at]), None, lines[at] != "ret;"),
        };
        *line = Some(text);
        reached.extend(target.and_then(|target| labels.get(target)));
        reached.extend(goes_on.then_some(at + 1));
    }
    kept.into_iter().flatten().collect()
}

/// The value of each register that is written once, from constants. A predicate is 0 or 1.
type Known<'a> = BTreeMap<&'a str, u32>;

/// A branch's target, and whether it is taken, if that is known.
fn branch<'a>(line: &'a str, known: &Known) -> Option<(&'a str, Option<bool>)> {
    let (instruction, target) = line.strip_suffix(';')?.rsplit_once(' ')?;
    let guard = instruction.strip_suffix("bra").or(instruction.strip_suffix("bra.uni"))?.trim();
    let predicate = known.get(guard.trim_start_matches(['@', '!']));
    let is_taken = predicate.map(|&value| (value != 0) != guard.starts_with("@!"));
    target
        .starts_with(LABEL)
        .then_some((target, if guard.is_empty() { Some(true) } else { is_taken }))
}

fn known_registers<'a>(lines: &[&'a str]) -> Known<'a> {
    let mut writes = BTreeMap::<&str, u32>::new();
    for register in lines.iter().flat_map(|line| line.split(';')).flat_map(may_write) {
        *writes.entry(register).or_default() += 1;
    }
    let mut known = Known::new();
    for line in lines {
        let result =
            evaluate(line, &known).filter(|(register, _)| writes.get(register) == Some(&1));
        known.extend(result);
    }
    known
}

/// The registers that a statement may write, among other words. An instruction's results are all in
/// its first operand, so this is every word up to that operand's end.
fn may_write(statement: &str) -> impl Iterator<Item = &str> {
    let head = statement.split(',').next().unwrap_or(statement);
    let head = if head.contains('{') { statement.split('}').next().unwrap_or(head) } else { head };
    // A guard such as `@p1` keeps its `@`, so that it does not count as a write to `p1`.
    head.split(|c: char| !(c.is_ascii_alphanumeric() || "_.@!".contains(c)))
}

/// The register that a line writes, and its value if the operands are known. Only the instructions
/// that the compiler uses to test a constant are recognised.
fn evaluate<'a>(line: &'a str, known: &Known) -> Option<(&'a str, u32)> {
    let (opcode, operands) = line.strip_suffix(';')?.split_once(' ')?;
    let mut operands = operands.split(',');
    let register = operands.next()?;
    let value = |it: &str| known.get(it).copied().or(it.parse::<i64>().ok().map(|it| it as u32));
    let [a, b] = [(); 2].map(|()| operands.next().and_then(value));
    let result = match opcode {
        "mov.u32" | "mov.b32" => a?,
        "and.b32" => a? & b?,
        "and.pred" if a == Some(0) || b == Some(0) => 0,
        "or.pred" if a == Some(1) || b == Some(1) => 1,
        "and.pred" => (a? != 0 && b? != 0).into(),
        "or.pred" => (a? != 0 || b? != 0).into(),
        "not.pred" => (a? == 0).into(),
        "setp.eq.b32" => (a? == b?).into(),
        "setp.ne.b32" => (a? != b?).into(),
        "setp.lt.u32" => (a? < b?).into(),
        "setp.gt.u32" => (a? > b?).into(),
        _ => return None,
    };
    Some((register, result))
}

#[cfg(test)]
mod tests {
    use alloc::format;

    /// Whether each arm of a branch is left after pruning: the one below it, and its target. `test` is
    /// the lines before the branch, separated by `/`, and its guard.
    fn arms(test: &str) -> [bool; 2] {
        let ptx =
            format!("mov.u32 r1,12;/{test} bra $L1;/below;/bra.uni $L2;/$L1:/taken;/$L2:/ret;");
        let pruned = super::prune(&ptx.replace('/', "\n"));
        assert!(pruned.ends_with("$L2:\nret;\n"), "{pruned}");
        ["below;", "taken;"].map(|arm| pruned.contains(arm))
    }

    #[test]
    fn a_test_of_a_constant_leaves_one_arm() {
        for (test, is_taken) in [
            ("and.b32 r2,r1,8;/setp.eq.b32 p1,r2,0;/@p1", false),
            ("and.b32 r2,r1,-13;/setp.eq.b32 p1,r2,0;/@p1", true),
            ("setp.ne.b32 p1,r1,12;/@!p1", true),
            ("setp.lt.u32 p1,r1,12;/and.pred p2,p9,p1;/@p2", false),
            ("setp.gt.u32 p1,r1,11;/or.pred p2,p1,p9;/not.pred p3,p2;/@p3", false),
            ("setp.gt.u32 p1,r1,12;/or.pred p2,p1,p1;/@p2", false),
            ("setp.lt.u32 p1,r1,-1;/and.pred p2,p1,p1;/@p2", true),
        ] {
            assert_eq!(arms(test), [!is_taken, is_taken], "{test}");
        }
    }

    #[test]
    fn a_value_that_may_change_leaves_both() {
        for before in [
            "add.s32 r1,r1,1;",
            "@p9 mov.u32 r1,0;",
            "mov.b64 {_,r1},rd1;",
            "shfl.sync.idx.b32 r1|p8,r2,0,31,-1;",
            "{ .reg .pred p; setp.ne.u32 p,r4,0; @p ld.global.v2.b32 {r3,r1},[rd1]; }",
            "setp.eq.b32 p1,r7,0;",
        ] {
            assert_eq!(arms(&format!("{before}/setp.eq.b32 p1,r1,12;/@p1")), [true; 2], "{before}");
        }
        for test in
            ["@p9 setp.eq.b32 p1,r1,12;/@p1", "setp.eq.b32 p1,r1,12;/and.pred p2,p1,p9;/@p2"]
        {
            assert_eq!(arms(test), [true; 2], "{test}");
        }
    }

    #[test]
    fn loops_and_the_labels_of_inline_ptx_stay() {
        let ptx = "$L1:\nagain:\n@p bra again;\nbra.uni again;\n@p1 bra $L1;\nret;\n";
        assert_eq!(super::prune(&format!("{ptx}$L2:\nbra.uni $L1;\n")), ptx);
    }
}
