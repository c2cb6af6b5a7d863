//! The promises of a Rust crate.

use std::error::Error;

use serde_json::Value;

/// Traits whose presence follows from private fields, or from the compiler's version.
const INCIDENTAL: [&str; 6] =
    ["Freeze", "Unpin", "UnsafeUnpin", "UnwindSafe", "RefUnwindSafe", "StructuralPartialEq"];

pub fn list(path: &str) -> Result<Vec<String>, Box<dyn Error>> {
    let mut json: Value = serde_json::from_str(&std::fs::read_to_string(path)?)?;
    hoist_from_children(&mut json).ok_or("no index")?;
    std::fs::write(path, json.to_string())?;
    let name = json["index"][json["root"].to_string()]["name"].as_str().ok_or("no crate name")?;
    let api = public_api::Builder::from_rustdoc_json(path).omit_blanket_impls(true).build()?;
    let lines = api.items().map(|item| shorten(&item.to_string(), name)).filter(|line| {
        let implements = |name| line.contains(&format!(" {name} for "));
        !(line.starts_with("impl") && (line.contains(" !") || INCIDENTAL.iter().any(implements)))
    });
    let mut lines: Vec<String> = lines.collect();
    let is_named = |item: &&Value| {
        let last = item["name"].as_str().unwrap_or("");
        let defines = |word: &str| {
            word.split('<').next().unwrap_or("").trim_end_matches(':').rsplit("::").next()
                == Some(last)
        };
        let is_keyword = |word: &&str| ["enum", "struct", "trait"].contains(word);
        lines.iter().any(|line| {
            line.split(' ').skip_while(|word| !is_keyword(word)).nth(1).is_some_and(defines)
        })
    };
    let items = json["index"].as_object().ok_or("no index")?.values();
    let sets = items.filter_map(|item| Some((item, closed_set(item, &json["index"])?)));
    let sets: Vec<_> = sets.filter(|(item, _)| is_named(item)).map(|(_, set)| set).collect();
    lines.extend(sets);
    Ok(lines)
}

/// An item with several names is printed by the one that is no re-export. This counts a module's
/// re-export from its own children as the definition, so that moving an item there changes no line.
fn hoist_from_children(json: &mut Value) -> Option<()> {
    let mut hoisted = Vec::new();
    for (module, item) in json["index"].as_object()? {
        let Some(members) = item["inner"]["module"]["items"].as_array() else { continue };
        let home = json["paths"][module]["path"].as_array().filter(|path| path.len() > 1);
        for (at, member) in members.iter().enumerate() {
            let import = &json["index"][member.to_string()]["inner"]["use"];
            let origin = json["paths"][import["id"].to_string()]["path"].as_array();
            if let (Some(home), Some(origin)) = (home, origin)
                && import["is_glob"] == false
                && origin.starts_with(home)
                && origin.last() == Some(&import["name"])
            {
                hoisted.push((module.clone(), at, import["id"].clone()));
            }
        }
    }
    for (module, at, id) in hoisted {
        json["index"][module]["inner"]["module"]["items"][at] = id;
    }
    Some(())
}

/// Cuts other crates' paths to their last part, since they run through private modules.
fn shorten(line: &str, name: &str) -> String {
    let in_path = |c: char| c.is_alphanumeric() || c == '_' || c == ':';
    let cut = |piece: &str| match piece.split_once("::") {
        Some((root, _)) if !root.is_empty() && root != name && !line.starts_with("pub use") => {
            piece.rsplit("::").next().unwrap_or(piece).to_owned()
        }
        _ => piece.to_owned(),
    };
    line.split_inclusive(|c| !in_path(c)).map(cut).collect()
}

/// One line for a set that cannot grow without breaking users: an exhaustive enum's variants, an
/// open struct's fields, or the items that a trait requires.
fn closed_set(item: &Value, index: &Value) -> Option<String> {
    if item["crate_id"] != 0 || item["attrs"].to_string().contains("non_exhaustive") {
        return None;
    }
    let (kind, inner) = item["inner"].as_object()?.iter().next()?;
    let members = match kind.as_str() {
        "enum" => &inner["variants"],
        "struct" if inner["kind"]["plain"]["has_stripped_fields"] == false => {
            &inner["kind"]["plain"]["fields"]
        }
        "trait" => &inner["items"],
        _ => return None,
    };
    let has_default = |member: &Value| {
        let inner = &member["inner"];
        inner["function"]["has_body"] == true || !inner["assoc_const"]["value"].is_null()
    };
    let members = members.as_array()?.iter().map(|id| &index[id.to_string()]);
    let mut names: Vec<_> =
        members.filter(|m| !has_default(m)).filter_map(|m| m["name"].as_str()).collect();
    names.sort_unstable();
    Some(
        format!("{kind} {} takes exactly: {}", item["name"].as_str()?, names.join(", "))
            .trim_end()
            .into(),
    )
}
