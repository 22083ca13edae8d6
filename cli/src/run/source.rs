//! One of the files of `run`, and the tensors to take from it.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Error, Result, anyhow};
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;

use super::dump::Dump;
use super::names::{list, quote};
use super::roles::{Names, Role};

/// The type and the bytes of each tensor that was taken.
pub type Taken = BTreeMap<Role, (Dtype, Vec<u8>)>;

pub struct Source<'a> {
    pub path: &'a Path,
    names: &'a Names,
    dump: Dump,
    used: Vec<(Role, &'a str)>,
}

impl<'a> Source<'a> {
    pub fn open(path: &'a Path, names: &'a Names) -> Result<Self> {
        let dump = Dump::open(path).with_context(|| path.display().to_string())?;
        Ok(Self { path, names, dump, used: Vec::new() })
    }

    /// Takes the tensor for a role that cannot be left out.
    pub fn require(&mut self, role: Role) -> Result<()> {
        let name = self.names.given(role).unwrap_or(role.into());
        self.dump.info(name).ok_or_else(|| self.missing(role, &self.dump.names()))?;
        self.used.push((role, name));
        Ok(())
    }

    /// Takes the tensor for an optional role, if there is one. One that a flag names must exist.
    pub fn add(&mut self, role: Role) -> Result<()> {
        let has_default = self.dump.info(role.into()).is_some() && self.names.allows_default(role);
        if has_default || self.names.given(role).is_some() { self.require(role) } else { Ok(()) }
    }

    /// The error for a role that has no tensor, with advice on choosing one of the `others`.
    pub fn missing(&self, role: Role, others: &[String]) -> Error {
        let (path, name) = (self.path.display(), self.names.given(role).unwrap_or(role.into()));
        let has_experts = self.dump.info(Role::ExpertRows.into()).is_some();
        let advice = match role {
            Role::Input if has_experts => "to use the experts' rows, pass --experts".into(),
            Role::Post | Role::Comb | Role::Pre => "--streams needs it".into(),
            _ if !role.has_flag() => "--experts needs it".into(),
            _ => role.suggest(others).unwrap_or(format!("name one with --{role}")),
        };
        anyhow!(
            "{path}: tensor {} is missing; the file has {}; {advice}",
            quote(name),
            list(others)
        )
    }

    pub fn name(&self, role: Role) -> Option<&'a str> {
        self.used.iter().find(|&&(used, _)| used == role).map(|&(_, name)| name)
    }

    fn info(&self, name: &str) -> &TensorInfo {
        self.dump.info(name).expect("a name from the header")
    }

    /// Runs `check` on the tensor of a role that was taken, and names the file and the tensor in its error.
    pub fn check<T>(&self, role: Role, check: impl FnOnce(&TensorInfo) -> Result<T>) -> Result<T> {
        let (path, name) = (self.path.display(), self.name(role).expect("a role that was taken"));
        check(self.info(name)).map_err(|error| anyhow!("{path}: tensor {} {error}", quote(name)))
    }

    /// As [`Self::check`], but passes if no tensor plays the role.
    pub fn check_any(
        &self,
        role: Role,
        check: impl FnOnce(&TensorInfo) -> Result<()>,
    ) -> Result<()> {
        self.name(role).map_or(Ok(()), |_| self.check(role, check))
    }

    pub fn read(self) -> Result<Taken> {
        let types = Vec::from_iter(self.used.iter().map(|(_, name)| self.info(name).dtype));
        let wanted = Vec::from_iter(self.used.iter().map(|&(_, name)| name));
        let data = self.dump.read(&wanted).with_context(|| self.path.display().to_string())?;
        let take = |(&(role, name), dtype): (&(Role, &str), _)| (role, (dtype, data[name].clone()));
        Ok(self.used.iter().zip(types).map(take).collect())
    }

    pub fn ignored(&self) -> Vec<String> {
        let mut names = self.dump.names();
        names.retain(|name| self.used.iter().all(|(_, used)| used != name));
        names
    }

    /// Says which tensors are read, and which ignored.
    pub fn account(&self) -> String {
        let describe = |&(role, name): &(Role, &str)| {
            let tensor = format!("{} {:?}", quote(name), self.info(name).shape);
            if role.has_flag() { format!("{tensor} as the {role}") } else { tensor }
        };
        let used: Vec<_> = self.used.iter().map(describe).collect();
        let (path, ignored) = (self.path.display(), list(&self.ignored()));
        format!("read from {path}: {}\nignored in {path}: {ignored}", used.join(", "))
    }
}
