//! No source files of a crate import each other in a cycle.
//!
//! A file imports the file that defines an item which it names, however many re-exports lie between. `mod child;`
//! and a re-export are not imports by themselves. Code under `#[cfg(test)]` is left out.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, Item, ItemMod, ItemUse, UseTree, Visibility};

use crate::{METADATA, list, shortest_path, text};

/// The segments of a Rust path.
type Segments = Vec<String>;

/// What one module defines and names. Paths are as they are written.
#[derive(Default)]
struct Module {
    /// The file that holds it, relative to the folder of the crate's root file.
    file: String,
    definitions: BTreeSet<String>,
    /// Each name that a `use` brings into scope.
    aliases: BTreeMap<String, Segments>,
    /// The modules of its `use module::*`.
    globs: Vec<Segments>,
    /// The paths in its code and in its private `use` items.
    mentions: Vec<Segments>,
    children: Vec<ItemMod>,
}

impl Module {
    fn add_use(&mut self, mut path: Segments, tree: &UseTree, is_private: bool) {
        let (name, alias) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.add_use(path, &step.tree, is_private);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.add_use(path.clone(), tree, is_private));
            }
            UseTree::Glob(_) => return self.globs.push(path),
            UseTree::Name(leaf) => (&leaf.ident, None),
            UseTree::Rename(leaf) => (&leaf.ident, Some(leaf.rename.to_string())),
        };
        path.extend((name != "self").then(|| name.to_string()));
        self.mentions.extend(is_private.then(|| path.clone()));
        self.aliases.insert(alias.unwrap_or_else(|| path[path.len() - 1].clone()), path);
    }

    /// syn does not parse a macro's arguments, so this takes every `a::b::c` in them for a path.
    fn add_tokens(&mut self, tokens: TokenStream) {
        let mut colons = 0;
        for token in tokens {
            match (&token, self.mentions.last_mut()) {
                (TokenTree::Ident(name), Some(path)) if colons == 2 => path.push(name.to_string()),
                (TokenTree::Ident(name), _) => self.mentions.push(vec![name.to_string()]),
                (TokenTree::Group(group), _) => self.add_tokens(group.stream()),
                _ => {}
            }
            colons =
                if matches!(token, TokenTree::Punct(it) if it.as_char() == ':') { colons + 1 } else { 0 };
        }
    }
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        let (attributes, name) = match item {
            Item::Const(it) => (&it.attrs, Some(&it.ident)),
            Item::Enum(it) => (&it.attrs, Some(&it.ident)),
            Item::Fn(it) => (&it.attrs, Some(&it.sig.ident)),
            Item::Static(it) => (&it.attrs, Some(&it.ident)),
            Item::Struct(it) => (&it.attrs, Some(&it.ident)),
            Item::Trait(it) => (&it.attrs, Some(&it.ident)),
            Item::Type(it) => (&it.attrs, Some(&it.ident)),
            Item::Macro(it) => (&it.attrs, it.ident.as_ref()),
            Item::Impl(it) => (&it.attrs, None),
            Item::Mod(it) => (&it.attrs, None),
            Item::Use(it) => (&it.attrs, None),
            _ => return visit::visit_item(self, item),
        };
        if !is_for_tests(attributes) {
            self.definitions.extend(name.map(ToString::to_string));
            visit::visit_item(self, item);
        }
    }

    fn visit_impl_item_fn(&mut self, method: &syn::ImplItemFn) {
        if !is_for_tests(&method.attrs) {
            visit::visit_impl_item_fn(self, method);
        }
    }

    fn visit_item_mod(&mut self, child: &ItemMod) {
        self.children.push(child.clone());
    }

    fn visit_item_use(&mut self, item: &ItemUse) {
        self.add_use(Vec::new(), &item.tree, matches!(item.vis, Visibility::Inherited));
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.mentions.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        self.add_tokens(call.tokens.clone());
    }

    /// The path in `pub(super)` imports nothing.
    fn visit_visibility(&mut self, _: &Visibility) {}
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    let is_test = |it: &Attribute| it.parse_args::<syn::Ident>().is_ok_and(|condition| condition == "test");
    attributes.iter().any(|it| it.path().is_ident("cfg") && is_test(it))
}

/// A crate's modules, by their path from its root.
struct Crate {
    folder: PathBuf,
    modules: BTreeMap<Segments, Module>,
}

/// What a path names.
enum Named {
    Module(Segments),
    /// An item that this module defines.
    ItemOf(Segments),
}

impl Crate {
    fn read(root: &Path) -> Self {
        let folder = root.parent().expect("a file is in a folder").to_owned();
        let mut this = Self { folder, modules: BTreeMap::new() };
        this.add_file(Vec::new(), &root.file_name().expect("the root is a file").to_string_lossy());
        this
    }

    fn add_file(&mut self, path: Segments, file: &str) {
        let location = self.folder.join(file);
        let source =
            fs::read_to_string(&location).unwrap_or_else(|error| panic!("{}: {error}", location.display()));
        let syntax =
            syn::parse_file(&source).unwrap_or_else(|error| panic!("{}: {error}", location.display()));
        self.add_module(path, file, &syntax.items);
    }

    fn add_module(&mut self, path: Segments, file: &str, items: &[Item]) {
        let mut module = Module { file: file.to_owned(), ..Module::default() };
        items.iter().for_each(|item| module.visit_item(item));
        for child in std::mem::take(&mut module.children) {
            let path = [&path[..], &[child.ident.to_string()]].concat();
            let stem = path.join("/");
            match child.content {
                Some((_, items)) => self.add_module(path, file, &items),
                None if self.folder.join(format!("{stem}.rs")).exists() => {
                    self.add_file(path, &format!("{stem}.rs"))
                }
                None => self.add_file(path, &format!("{stem}/mod.rs")),
            }
        }
        self.modules.insert(path, module);
    }

    /// Resolves `path`, as written in the module `scope`. `None` is a local variable or something of another crate.
    fn resolve(&self, scope: &[String], path: &[String], depth: usize) -> Option<Named> {
        let mut module = scope.to_vec();
        for (index, name) in path.iter().enumerate() {
            match name.as_str() {
                "crate" => module.clear(),
                "super" => drop(module.pop()),
                "self" => {}
                _ => match self.look_up(&module, name, index + 1 == path.len(), depth) {
                    Some(Named::Module(inner)) => module = inner,
                    // A macro has defined the item, or the module re-exports it from another crate.
                    None if index > 0 && !self.modules[&module].aliases.contains_key(name) => {
                        return Some(Named::ItemOf(module));
                    }
                    item => return item,
                },
            }
        }
        Some(Named::Module(module))
    }

    /// A function may have the name of a module. At the end of a path, the function is meant.
    fn look_up(&self, scope: &[String], name: &String, is_last: bool, depth: usize) -> Option<Named> {
        // `use name::name;` and two globs can refer to each other without end.
        let depth = depth.checked_sub(1)?;
        let (module, child) = (&self.modules[scope], [scope, std::slice::from_ref(name)].concat());
        let is_shadowed = is_last && (module.definitions.contains(name) || module.aliases.contains_key(name));
        if self.modules.contains_key(&child) && !is_shadowed {
            Some(Named::Module(child))
        } else if module.definitions.contains(name) {
            Some(Named::ItemOf(scope.to_vec()))
        } else if let Some(path) = module.aliases.get(name) {
            self.resolve(scope, path, depth)
        } else {
            module.globs.iter().find_map(|glob| match self.resolve(scope, glob, depth.min(2))? {
                Named::Module(source) => self.look_up(&source, name, is_last, depth),
                Named::ItemOf(_) => None,
            })
        }
    }

    /// For each file, the other files that it imports.
    fn imports(&self) -> BTreeMap<&str, BTreeSet<&str>> {
        const MAX_RE_EXPORTS: usize = 8;
        let mut imports = BTreeMap::<_, BTreeSet<_>>::new();
        for (scope, module) in &self.modules {
            let files = module.mentions.iter().filter_map(|path| {
                match self.resolve(scope, path, MAX_RE_EXPORTS)? {
                    Named::ItemOf(owner) => Some(self.modules[&owner].file.as_str()),
                    // Only the items that are then taken from a module count.
                    Named::Module(_) => None,
                }
            });
            imports
                .entry(module.file.as_str())
                .or_default()
                .extend(files.filter(|file| *file != module.file));
        }
        imports
    }

    /// The shortest cycle through each file that is on one, unless an earlier cycle has shown that file.
    fn cycles(&self) -> Vec<String> {
        let imports = self.imports();
        let mut cycles: Vec<Vec<&str>> = Vec::new();
        for &file in imports.keys() {
            if !cycles.iter().any(|cycle| cycle.contains(&file)) {
                cycles.extend(shortest_path(file, |from| imports[from].iter().copied(), |to| to == file));
            }
        }
        cycles.iter().map(|cycle| cycle.join(" -> ")).collect()
    }
}

#[test]
fn no_files_of_a_crate_import_each_other_in_a_cycle() {
    let members = list(&METADATA, "packages").iter().filter(|package| package["source"].is_null());
    let targets = members.flat_map(|package| list(package, "targets"));
    let roots =
        targets.filter(|target| list(target, "kind").iter().any(|kind| kind == "lib" || kind == "bin"));
    let crates: Vec<_> = roots.map(|target| Crate::read(Path::new(text(target, "src_path")))).collect();
    assert!(
        crates.iter().flat_map(|it| it.imports().into_values()).any(|files| !files.is_empty()),
        "no import was found"
    );

    let describe = |it: &Crate| {
        Vec::from_iter(it.cycles().iter().map(|cycle| format!("{}: {cycle}", it.folder.display())))
    };
    let cycles: Vec<_> = crates.iter().flat_map(describe).collect();
    assert!(cycles.is_empty(), "move what these files share into a file of its own:\n{}", cycles.join("\n"));
}

/// What counts as a cycle.
mod examples {
    use super::*;

    const CYCLE: [&str; 1] = ["a.rs -> b.rs -> a.rs"];
    const NONE: [&str; 0] = [];

    /// The cycles of a crate whose `lib.rs` declares the modules `a` and `b`.
    fn cycles(lib: &str, a: &str, b: &str) -> Vec<String> {
        let folder = tempfile::tempdir().expect("create a folder");
        for (file, source) in [("lib.rs", &*format!("mod a; mod b; {lib}")), ("a.rs", a), ("b.rs", b)] {
            fs::write(folder.path().join(file), source).expect("write a file");
        }
        Crate::read(&folder.path().join("lib.rs")).cycles()
    }

    #[test]
    fn two_files_that_use_each_other() {
        assert_eq!(cycles("", "use crate::b::B; struct A;", "use super::a::{A as C}; struct B;"), CYCLE);
    }

    #[test]
    fn three_files_in_a_ring() {
        let found = cycles("struct Root(a::A);", "struct A(crate::b::B);", "struct B(crate::Root);");
        assert_eq!(found, ["a.rs -> b.rs -> lib.rs -> a.rs"]);
    }

    #[test]
    fn a_cycle_through_re_exports() {
        assert_eq!(
            cycles("pub use a::A; pub use b::*;", "struct A(crate::B);", "struct B(crate::A);"),
            CYCLE
        );
    }

    #[test]
    fn a_cycle_through_an_imported_module() {
        assert_eq!(cycles("", "use crate::b::{self}; fn f() { b::g() }", "fn g() { crate::a::f() }"), CYCLE);
    }

    #[test]
    fn a_cycle_through_a_glob_import() {
        assert_eq!(cycles("", "use crate::b::*; struct A(B);", "struct B(crate::a::A);"), CYCLE);
    }

    #[test]
    fn a_cycle_through_the_arguments_of_a_macro() {
        assert_eq!(cycles("", "fn f() { vec![crate::b::g()]; }", "fn g() { crate::a::f() }"), CYCLE);
    }

    #[test]
    fn a_parent_and_a_child_that_use_each_other() {
        let found = cycles("pub use a::A; struct Root(A);", "struct A(super::Root);", "");
        assert_eq!(found, ["a.rs -> lib.rs -> a.rs"]);
    }

    #[test]
    fn a_parent_that_only_re_exports_its_child_is_no_cycle() {
        assert_eq!(cycles("pub use a::A; struct Root;", "pub(super) struct A(super::Root);", ""), NONE);
    }

    #[test]
    fn a_variable_with_the_name_of_a_module_is_no_cycle() {
        assert_eq!(cycles("fn f(a: u8) -> u8 { a }", "fn g() { crate::f(0); }", ""), NONE);
    }

    #[test]
    fn an_import_in_tests_is_no_cycle() {
        let b = "struct B; #[cfg(test)] mod tests { use crate::a::A; }";
        assert_eq!(cycles("", "struct A(crate::b::B);", b), NONE);
    }
}
