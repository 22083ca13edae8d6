//! The device code of allfuse.

#![no_std]
