//! Reads a crate's modules: what each defines, imports and mentions. Test-only code is left out.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use proc_macro2::{Ident, TokenStream, TokenTree};
use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Attribute, ImplItem, Item, Meta, Token, UseTree, Visibility};

/// A path, as in `["crate", "pool", "Pool"]`.
pub type Names = Vec<String>;

/// A crate's modules, by their paths from its root.
pub type Modules = BTreeMap<Names, Module>;

#[derive(Default)]
pub struct Module {
    /// The module of the file that holds it: itself, unless it is inline.
    pub file_module: Names,
    pub file: PathBuf,
    pub items: BTreeSet<String>,
    pub macros: BTreeSet<String>,
    /// Each name that a `use` brings in, with its path. The name of a glob is `*`.
    pub imports: Vec<(String, Names)>,
    /// The paths that it depends on, with their lines. A re-export alone is no dependency.
    pub mentions: Vec<(Names, usize)>,
    /// Whether it holds anything but `mod` and `use` lines.
    pub has_code: bool,
}

/// Parses the crate whose root file is `root`. `read` gives a file's text, if it exists.
pub fn parse(root: &Path, read: &dyn Fn(&Path) -> Option<String>) -> Result<Modules, String> {
    let mut parser = Parser { read, modules: Modules::new(), at: Names::new(), error: None };
    parser.file(root.into(), &read(root).ok_or(format!("cannot read {}", root.display()))?);
    parser.error.map_or(Ok(parser.modules), Err)
}

struct Parser<'a> {
    read: &'a dyn Fn(&Path) -> Option<String>,
    modules: Modules,
    at: Names,
    error: Option<String>,
}

impl Parser<'_> {
    fn module(&mut self) -> &mut Module {
        self.modules.entry(self.at.clone()).or_default()
    }

    fn file(&mut self, file: PathBuf, text: &str) {
        match syn::parse_file(text) {
            Ok(parsed) if is_test_only(&parsed.attrs) => {}
            Ok(parsed) => {
                (self.module().file, self.module().file_module) = (file, self.at.clone());
                parsed.items.iter().for_each(|item| self.visit_item(item));
            }
            Err(error) => self.error = Some(format!("{}: {error}", file.display())),
        }
    }

    fn child(&mut self, item: &syn::ItemMod) {
        let parent = (self.module().file.clone(), self.module().file_module.clone());
        self.at.push(item.ident.to_string());
        if let Some((_, items)) = &item.content {
            (self.module().file, self.module().file_module) = parent;
            items.iter().for_each(|item| self.visit_item(item));
        } else {
            let stem = self.modules[&Names::new()].file.with_file_name(self.at.join("/"));
            let files = [stem.with_extension("rs"), stem.join("mod.rs")];
            match files.into_iter().find_map(|file| Some(((self.read)(&file)?, file))) {
                Some((text, file)) => self.file(file, &text),
                None => self.error = Some(format!("no file for the module {}", stem.display())),
            }
        }
        self.at.pop();
    }

    fn import(&mut self, tree: &UseTree, mut path: Names, is_private: bool) {
        let (name, line) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.import(&step.tree, path, is_private);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|it| self.import(it, path.clone(), is_private));
            }
            UseTree::Glob(glob) => ("*".into(), glob.star_token.span.start().line),
            UseTree::Name(syn::UseName { ident })
            | UseTree::Rename(syn::UseRename { ident, .. }) => {
                path.extend((ident != "self").then(|| ident.to_string()));
                let name = match tree {
                    UseTree::Rename(it) => it.rename.to_string(),
                    _ => path.last().cloned().unwrap_or_default(),
                };
                (name, ident.span().start().line)
            }
        };
        if is_private {
            self.module().mentions.push((path.clone(), line));
        }
        self.module().imports.push((name, path));
    }

    fn mention<'a>(&mut self, path: impl IntoIterator<Item = &'a Ident>, suffix: &str) {
        let path: Vec<_> = path.into_iter().collect();
        let mut names: Names = path.iter().map(ToString::to_string).collect();
        if let [only] = &mut names[..] {
            *only += suffix;
        }
        self.module().mentions.push((names, path[0].span().start().line));
    }

    /// A macro's input has no grammar, so every run of names joined by `::` counts as a path.
    fn tokens(&mut self, stream: TokenStream) {
        let tokens: Vec<_> = stream.into_iter().collect();
        let is = |at: usize, mark| matches!(tokens.get(at), Some(TokenTree::Punct(it)) if it.as_char() == mark);
        let ident = |at: usize| match tokens.get(at) {
            Some(TokenTree::Ident(ident)) => Some(ident),
            _ => None,
        };
        let mut at = 0;
        while at < tokens.len() {
            if let TokenTree::Group(group) = &tokens[at] {
                self.tokens(group.stream());
            } else if let Some(first) = ident(at) {
                if first == "struct" || first == "enum" {
                    self.module().items.extend(ident(at + 1).map(Ident::to_string));
                }
                let (mut path, is_field) = (vec![first], is(at.wrapping_sub(1), '.'));
                while let Some(next) = ident(at + 3).filter(|_| is(at + 1, ':') && is(at + 2, ':'))
                {
                    path.push(next);
                    at += 3;
                }
                if !is_field || path.len() > 1 {
                    self.mention(path, if is(at + 1, '!') { "!" } else { "" });
                }
            }
            at += 1;
        }
    }
}

impl Visit<'_> for Parser<'_> {
    fn visit_item(&mut self, item: &Item) {
        let (attributes, name) = match item {
            Item::Const(it) => (&it.attrs, Some(&it.ident)),
            Item::Enum(it) => (&it.attrs, Some(&it.ident)),
            Item::Fn(it) => (&it.attrs, Some(&it.sig.ident)),
            Item::ForeignMod(it) => (&it.attrs, None),
            Item::Impl(it) => (&it.attrs, None),
            Item::Macro(it) => (&it.attrs, it.ident.as_ref()),
            Item::Mod(it) => (&it.attrs, None),
            Item::Static(it) => (&it.attrs, Some(&it.ident)),
            Item::Struct(it) => (&it.attrs, Some(&it.ident)),
            Item::Trait(it) => (&it.attrs, Some(&it.ident)),
            Item::Type(it) => (&it.attrs, Some(&it.ident)),
            Item::Union(it) => (&it.attrs, Some(&it.ident)),
            Item::Use(it) => (&it.attrs, None),
            _ => return,
        };
        match item {
            _ if is_test_only(attributes) => {}
            Item::Mod(child) => self.child(child),
            Item::Use(it) => self.import(&it.tree, vec![], matches!(it.vis, Visibility::Inherited)),
            _ => {
                self.module().has_code = true;
                self.module().items.extend(name.map(Ident::to_string));
                if let Item::Macro(_) = item {
                    self.module().macros.extend(name.map(Ident::to_string));
                }
                visit::visit_item(self, item);
            }
        }
    }

    fn visit_impl_item(&mut self, item: &ImplItem) {
        if !matches!(item, ImplItem::Fn(it) if is_test_only(&it.attrs)) {
            visit::visit_impl_item(self, item);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.leading_colon.is_none() {
            self.mention(path.segments.iter().map(|segment| &segment.ident), "");
        }
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.mention(call.path.segments.iter().map(|segment| &segment.ident), "!");
        self.tokens(call.tokens.clone());
    }

    fn visit_attribute(&mut self, _: &Attribute) {}

    fn visit_visibility(&mut self, _: &Visibility) {}
}

fn is_test_only(attributes: &[Attribute]) -> bool {
    let conditions = attributes.iter().filter(|it| it.path().is_ident("cfg"));
    conditions.filter_map(|it| it.parse_args().ok()).any(|condition| needs_tests(&condition))
}

/// Whether a `cfg` condition can hold only in a test, fuzz or loom build.
fn needs_tests(condition: &Meta) -> bool {
    let Meta::List(list) = condition else {
        return ["test", "fuzzing", "loom"].iter().any(|name| condition.path().is_ident(name));
    };
    let parts = list.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated);
    let parts = parts.unwrap_or_default();
    list.path.is_ident("all") && parts.iter().any(needs_tests)
        || list.path.is_ident("any") && parts.iter().all(needs_tests)
}
