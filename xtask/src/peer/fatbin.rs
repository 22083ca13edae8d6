//! The containers of GPU code in a CUDA library.

/// The magic number, version 1, and the header's length.
const MAGIC: [u8; 8] = [0x50, 0xED, 0x55, 0xBA, 1, 0, 16, 0];
const HEADER_BYTES: usize = 16;
const CUBIN: usize = 2;

/// Zeroes all GPU code but sm_90's, so that the library compresses well. `None` if it is truncated.
pub(super) fn keep_only_sm90(library: &mut [u8]) -> Option<()> {
    let mut end = 0;
    while let Some(skipped) = library[end..].windows(MAGIC.len()).position(|bytes| bytes == MAGIC) {
        let mut entry = end + skipped + HEADER_BYTES;
        end = entry.checked_add(number(library, entry - 8, 8)?)?;
        while entry < end {
            let field = |offset, bytes| number(library, entry + offset, bytes);
            let (kind, arch) = (field(0, 2)?, field(28, 4)?);
            let start = entry + field(4, 4).filter(|&header| header > 0)?;
            entry = start.checked_add(field(8, 8)?)?;
            let code = library.get_mut(start..entry)?;
            if (kind, arch) != (CUBIN, 90) {
                code.fill(0);
            }
        }
    }
    Some(())
}

fn number(library: &[u8], offset: usize, bytes: usize) -> Option<usize> {
    let digits = library.get(offset..offset + bytes)?.iter().rev();
    Some(digits.fold(0, |number, &byte| number << 8 | usize::from(byte)))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Entries of a kind and an architecture, whose code repeats a byte.
    fn library(entries: [(u8, u8, u8); 3]) -> Vec<u8> {
        let entries = entries.map(|(kind, arch, code)| {
            let mut entry = [vec![0; 32], vec![code; 8]].concat();
            (entry[0], entry[4], entry[8], entry[28]) = (kind, 32, 8, arch);
            entry
        });
        [b"host code", &MAGIC[..], &120_u64.to_le_bytes(), &entries.concat(), b"more"].concat()
    }

    #[test]
    fn only_hoppers_machine_code_stays() {
        let mut bytes = library([(2, 80, 7), (2, 90, 7), (1, 90, 7)]).repeat(2);
        assert_eq!(keep_only_sm90(&mut bytes.clone()[..100]), None);
        keep_only_sm90(&mut bytes).unwrap();
        assert_eq!(bytes, library([(2, 80, 0), (2, 90, 7), (1, 90, 0)]).repeat(2));
    }
}
