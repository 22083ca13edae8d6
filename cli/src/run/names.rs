//! Tensors' names in messages.

use itertools::Itertools;

/// How many tensors a message names. A model's shard has hundreds.
const NAMES_SHOWN: usize = 16;

/// Escapes a name, so that it cannot break a line or steer the terminal.
pub fn quote(name: &str) -> String {
    format!("`{}`", name.escape_debug())
}

pub fn list(names: &[String]) -> String {
    let shown = names.iter().take(NAMES_SHOWN).map(|name| quote(name)).join(", ");
    match names.len().saturating_sub(NAMES_SHOWN) {
        0 if names.is_empty() => "none".into(),
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
