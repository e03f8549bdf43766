//! Reads which files of a crate use which, following re-exports to the file that defines each item.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// A module or an item, from the crate's root.
type ItemPath = Vec<String>;

/// For each file, as its module's path with slashes, the files that it uses. The root and
/// the tests are left out.
pub(crate) type Graph = BTreeMap<String, BTreeSet<String>>;

#[derive(Default)]
struct Module {
    /// What it names, and whether only to re-export it.
    paths: Vec<(ItemPath, bool)>,
}

pub(crate) fn read(src: &Path) -> Graph {
    let mut sources = BTreeMap::new();
    find_sources(src, &[], &mut sources);
    let parse = |(at, text): (&ItemPath, &String)| (at.clone(), parse(at, text, &sources));
    let modules: BTreeMap<_, _> = sources.iter().map(parse).collect();
    let uses = |at: &ItemPath, module: &Module| {
        let used = module.paths.iter().filter(|(_, is_export)| !is_export);
        // An item whose home is the root is another crate's.
        let homes = used.map(|(path, _)| home(path, &modules));
        let homes = homes.filter(|home| home != at && !home.is_empty());
        homes.map(|home| home.join("/")).collect()
    };
    modules.iter().skip(1).map(|(at, module)| (at.join("/"), uses(at, module))).collect()
}

fn find_sources(folder: &Path, at: &[String], sources: &mut BTreeMap<ItemPath, String>) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap();
        let is_parent = ["mod", "lib", "main"].contains(&name);
        let module = [at, &Vec::from_iter((!is_parent).then(|| name.to_owned()))].concat();
        if name == "tests" {
            continue;
        } else if path.is_dir() {
            find_sources(&path, &module, sources);
        } else {
            sources.insert(module, fs::read_to_string(path).unwrap());
        }
    }
}

fn parse(at: &ItemPath, text: &str, sources: &BTreeMap<ItemPath, String>) -> Module {
    let text = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let code = Vec::from_iter(text.lines().map(|line| line.split("//").next().unwrap())).join(" ");
    let code = code.replace("::", "·");
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    let tokens = code.split_inclusive(|c| !is_word(c)).flat_map(|token| {
        let (word, mark) = token.split_at(token.trim_end_matches(|c| !is_word(c)).len());
        [word, mark.trim()]
    });
    let tokens = Vec::from_iter(tokens.filter(|token| !token.is_empty()));
    let mut module = Module::default();
    for (index, pair) in tokens.windows(2).enumerate().skip(2) {
        let is_child = || sources.contains_key(&[&at[..], &[pair[0].to_owned()]].concat());
        let starts_path = ["crate", "super", "self"].contains(&pair[0]) || is_child();
        if pair[1] == "·" && !["·", "in"].contains(&tokens[index - 1]) && starts_path {
            let is_export = tokens[index - 1] == "use" && ["pub", ")"].contains(&tokens[index - 2]);
            let mut found = |path| module.paths.push((path, is_export));
            expand(&mut &tokens[index..], at.clone(), &mut found);
        }
    }
    module
}

/// Gives `found` each path of the tree at the front of `tokens`.
fn expand(tokens: &mut &[&str], mut path: ItemPath, found: &mut impl FnMut(ItemPath)) {
    loop {
        match *tokens.split_off_first().unwrap() {
            "crate" => path.clear(),
            "super" => drop(path.pop()),
            "self" => {}
            "{" => {
                while tokens[0] != "}" {
                    expand(tokens, path.clone(), found);
                    *tokens = &tokens[tokens.iter().position(|&t| t == "," || t == "}").unwrap()..];
                    *tokens = tokens.strip_prefix(&[","]).unwrap_or(tokens);
                }
                *tokens = &tokens[1..];
                return;
            }
            name => path.push(name.to_owned()),
        }
        let Some(rest) = tokens.strip_prefix(&["·"]) else { return found(path) };
        *tokens = rest;
    }
}

/// The module that defines the item at `path`.
fn home(path: &[String], modules: &BTreeMap<ItemPath, Module>) -> ItemPath {
    let depth = (0..=path.len()).rfind(|&depth| modules.contains_key(&path[..depth])).unwrap();
    let (module, item) = (&path[..depth], path.get(depth));
    let passed_on = modules[module].paths.iter().map(|(source, _)| source).find(|source| {
        source.last() == item && source.split_last().is_some_and(|(_, parent)| parent != module)
    });
    passed_on.map_or(module.to_vec(), |source| home(source, modules))
}
