//! The order in which bands' calls are begun and finished, so that each hides behind another band's work.

use std::collections::VecDeque;

/// Takes every band through `steps` calls, and returns the bands in their order.
///
/// `begin` queues a band's work for one step, and begins its call. That call is finished only when
/// the band is due again, after every other band has had its turn.
pub fn in_turns<Band, InFlight, E>(
    bands: Vec<Band>,
    steps: usize,
    mut begin: impl FnMut(usize, Band) -> Result<InFlight, E>,
    mut finish: impl FnMut(InFlight) -> Result<Band, E>,
) -> Result<Vec<Band>, E> {
    if steps == 0 {
        return Ok(bands);
    }
    let begun = bands.into_iter().map(|band| begin(0, band));
    let mut flights = begun.collect::<Result<VecDeque<_>, E>>()?;
    for (step, _) in itertools::iproduct!(1..steps, 0..flights.len()) {
        let band = finish(flights.pop_front().expect("every band is in flight"))?;
        flights.push_back(begin(step, band)?);
    }
    flights.into_iter().map(finish).collect()
}

#[test]
fn a_call_is_finished_after_the_other_bands_work() {
    let log = std::cell::RefCell::new(Vec::new());
    let note = |event: String, band: char| {
        log.borrow_mut().push(event);
        Ok::<_, ()>(band)
    };
    let begin = |step, band| note(format!("{band}{step}"), band);
    assert_eq!(
        in_turns(vec!['a', 'b'], 2, begin, |band| note(format!("-{band}"), band)),
        Ok(vec!['a', 'b'])
    );
    assert_eq!(log.take().join(" "), "a0 b0 -a a1 -b b1 -a -b");
}
