//! The pages whose examples are compiled and run as doctests.

#[doc = include_str!("../docs/patterns.md")]
#[cfg(doctest)]
struct Patterns;

#[doc = include_str!("../README.md")]
#[cfg(doctest)]
struct Readme;
