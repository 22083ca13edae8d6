//! Finds which files of a crate import which, by following each path to the file that defines it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use syn::visit::{self, Visit};
use syn::{Item, ItemMod, UseTree};

/// The segments of a path. A module's path starts below the crate's root.
type Segments = Vec<String>;

/// One file's use of a name that another file of its crate defines.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Import {
    /// The module of the file that uses the name.
    pub from: Segments,
    /// The module of the file that defines the name.
    pub to: Segments,
    pub name: String,
}

/// The imports between the files of the crate whose `lib.rs` or `main.rs` is `root`.
///
/// A path counts whether it is in a `use` or written out in code. Unit tests within a file do not
/// count, since they may use the whole crate.
pub(super) fn of_crate(root: &Path) -> BTreeSet<Import> {
    let mut modules = Modules::default();
    modules.read(root, root.with_file_name(""), Segments::new());
    let mut imports = BTreeSet::new();
    for (from, module) in &modules.0 {
        for path in &module.paths {
            if let Some(Target { module: to, item }) = modules.resolve(from, path, 0) {
                let name = item.unwrap_or_else(|| to.join("::"));
                let (from, to) = (module.file.clone(), modules.0[&to].file.clone());
                imports.insert(Import { from, to, name });
            }
        }
    }
    imports.retain(|import| import.from != import.to);
    imports
}

#[derive(Default)]
struct Modules(BTreeMap<Segments, Module>);

#[derive(Default)]
struct Module {
    /// The module that has the file: this one, unless it is written inline in another.
    file: Segments,
    defined: BTreeSet<String>,
    /// The path behind each name that a `use` brings in.
    aliases: BTreeMap<String, Segments>,
    globs: Vec<Segments>,
    /// Every path that may lead to another module.
    paths: Vec<Segments>,
}

struct Target {
    module: Segments,
    /// `None` if the path names the module itself.
    item: Option<String>,
}

impl Modules {
    /// Adds the module in `file` and its submodules, whose files are in `folder`.
    fn read(&mut self, file: &Path, folder: PathBuf, path: Segments) {
        let syntax = syn::parse_file(&std::fs::read_to_string(file).unwrap()).unwrap();
        self.add(&syntax.items, &folder, path.clone(), path);
    }

    fn add(&mut self, items: &[Item], folder: &Path, path: Segments, file: Segments) {
        let mut module = Module { file, ..Module::default() };
        for item in items {
            let Item::Mod(child) = item else {
                module.defined.extend(defined_name(item));
                module.visit_item(item);
                continue;
            };
            let name = child.ident.to_string();
            let (folder, path) = (folder.join(&name), [&path[..], &[name]].concat());
            match &child.content {
                Some(_) if is_unit_test(child) => {}
                Some((_, items)) => self.add(items, &folder, path, module.file.clone()),
                // A file that `#[path]` takes from another crate is checked with that crate.
                None if child.attrs.iter().any(|attr| attr.path().is_ident("path")) => {}
                None => {
                    let files = [folder.with_extension("rs"), folder.join("mod.rs")];
                    self.read(files.iter().find(|file| file.exists()).unwrap(), folder, path);
                }
            }
        }
        self.0.insert(path, module);
    }

    /// Follows `path` from the module `from`. `None` if it leads out of the crate.
    fn resolve(&self, from: &Segments, path: &[String], depth: usize) -> Option<Target> {
        let mut target = Target { module: from.clone(), item: None };
        for (index, segment) in path.iter().enumerate() {
            match segment.as_str() {
                _ if target.item.is_some() => break,
                "crate" => target.module.clear(),
                "super" => drop(target.module.pop()),
                "self" => {}
                name => match self.look_up(&target.module, name, depth) {
                    Some(found) => target = found,
                    None if index == 0 || self.0[&target.module].aliases.contains_key(name) => {
                        return None;
                    }
                    // A macro has defined the name, in the module that the path has reached.
                    None => target.item = Some(name.into()),
                },
            }
        }
        Some(target)
    }

    fn look_up(&self, scope: &Segments, name: &str, depth: usize) -> Option<Target> {
        /// Ends a search through glob imports that lead back to one another.
        const MAX_DEPTH: usize = 5;
        let (module, child) = (&self.0[scope], [&scope[..], &[name.into()]].concat());
        if self.0.contains_key(&child) {
            Some(Target { module: child, item: None })
        } else if module.defined.contains(name) {
            Some(Target { module: scope.clone(), item: Some(name.into()) })
        } else if depth == MAX_DEPTH {
            None
        } else if let Some(path) = module.aliases.get(name) {
            self.resolve(scope, path, depth + 1)
        } else {
            let globs = module.globs.iter().filter_map(|glob| self.resolve(scope, glob, depth + 1));
            let mut modules = globs.filter(|glob| glob.item.is_none());
            modules.find_map(|glob| self.look_up(&glob.module, name, depth + 1))
        }
    }
}

impl Module {
    fn add_use(&mut self, mut path: Segments, tree: &UseTree) {
        let (name, alias) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.add_use(path, &step.tree);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.add_use(path.clone(), tree));
            }
            UseTree::Glob(_) => {
                self.globs.push(path.clone());
                return self.paths.push(path);
            }
            UseTree::Name(leaf) => (&leaf.ident, None),
            UseTree::Rename(leaf) => (&leaf.ident, Some(leaf.rename.to_string())),
        };
        path.extend((name != "self").then(|| name.to_string()));
        self.aliases.insert(alias.unwrap_or_else(|| path[path.len() - 1].clone()), path.clone());
        self.paths.push(path);
    }
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_use(Segments::new(), &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.paths.push(path.segments.iter().map(|part| part.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }

    /// A macro's arguments have no syntax tree, so their text is searched for paths.
    fn visit_macro(&mut self, call: &syn::Macro) {
        let text = call.tokens.to_string().replace(" :: ", "::");
        let words = text.split(|c: char| !c.is_alphanumeric() && !"_:".contains(c));
        let paths = words.filter(|word| word.starts_with("crate::") || word.starts_with("super::"));
        self.paths.extend(paths.map(|path| path.split("::").map(String::from).collect()));
        visit::visit_macro(self, call);
    }

    /// The path in `pub(in path)` imports nothing.
    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}

fn defined_name(item: &Item) -> Option<String> {
    let name = match item {
        Item::Const(item) => &item.ident,
        Item::Enum(item) => &item.ident,
        Item::Fn(item) => &item.sig.ident,
        Item::Macro(item) => item.ident.as_ref()?,
        Item::Static(item) => &item.ident,
        Item::Struct(item) => &item.ident,
        Item::Trait(item) => &item.ident,
        Item::Type(item) => &item.ident,
        Item::Union(item) => &item.ident,
        _ => return None,
    };
    Some(name.to_string())
}

fn is_unit_test(module: &ItemMod) -> bool {
    let mut lists = module.attrs.iter().filter_map(|attr| attr.meta.require_list().ok());
    lists.any(|list| list.path.is_ident("cfg") && list.tokens.to_string().contains("test"))
}
