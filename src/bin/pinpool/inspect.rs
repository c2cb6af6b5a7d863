//! Shows a region's seats, who holds its space, and its objects.

use std::ffi::OsStr;
use std::fmt::Write;
use std::path::{Path, PathBuf};

use pinpool::Error;
use pinpool::shm::{Inspection, PeerId};
use pinpool_core::shm::protocol::{ObjectState, Standing};
use serde::Serialize;

use crate::check::size;
use crate::outcome::Outcome;

#[derive(Serialize)]
struct Report {
    format: u32,
    path: String,
    bytes: u64,
    chunk_size: u64,
    persist: bool,
    in_use: bool,
    max_seats: usize,
    max_objects: Option<usize>,
    space: Space,
    seats: Vec<Seat>,
    areas: Vec<Area>,
    objects: Vec<Object>,
}

/// Bytes of the heap, by who has them.
#[derive(Serialize)]
struct Space {
    capacity: u64,
    free: u64,
    seats: u64,
    areas: u64,
    object_table: u64,
    objects: u64,
}

#[derive(Serialize)]
struct Seat {
    id: String,
    state: &'static str,
    claimed_bytes: u64,
    held_objects: usize,
    held_bytes: u64,
}

#[derive(Serialize)]
struct Area {
    name: String,
    bytes: usize,
}

#[derive(Serialize)]
struct Object {
    id: String,
    name: Option<String>,
    bytes: u64,
    state: &'static str,
    writer: Option<String>,
    holders: Vec<String>,
}

/// `region` is a region's name or a path. If it could be either, the name comes first.
pub fn run(region: &OsStr, json: bool) -> Outcome {
    let named = region.to_str().and_then(|name| Inspection::path_of_name(name).ok());
    let path = named.filter(|named| named.exists() || !Path::new(region).exists());
    match read(path.unwrap_or_else(|| region.into())) {
        Ok(report) if json => {
            let text = serde_json::to_string_pretty(&report).expect("it has only text and numbers");
            Outcome { text: text + "\n", errors: Vec::new() }
        }
        Ok(report) => Outcome { text: describe(&report), errors: Vec::new() },
        Err(error) => Outcome { text: String::new(), errors: vec![error.to_string()] },
    }
}

/// Text that is safe on a terminal, and differs for different bytes.
fn text_of(name: &[u8]) -> String {
    let escape = |chunk: std::str::Utf8Chunk<'_>| {
        let valid = chunk.valid().split_inclusive(['\'', '"']).map(|part| {
            let plain = part.trim_end_matches(['\'', '"']);
            format!("{}{}", plain.escape_debug(), &part[plain.len()..])
        });
        valid.chain([chunk.invalid().escape_ascii().to_string()]).collect::<String>()
    };
    name.utf8_chunks().map(escape).collect()
}

fn read(path: PathBuf) -> Result<Report, Error> {
    let region = Inspection::open(&path)?;
    let (header, tenants) = (region.header(), region.seats());
    let bytes = |chunks: usize| chunks as u64 * header.chunk_size as u64;
    let [capacity, free, objects] = region.chunks().map(bytes);
    let seats = tenants.iter().map(|&(.., chunks)| bytes(chunks)).sum();
    let mut space = Space { capacity, free, seats, areas: 0, object_table: 0, objects };
    let mut areas = Vec::new();
    region.areas(|name, len, chunks| match name {
        Some(name) => {
            space.areas += bytes(chunks);
            areas.push(Area { name: text_of(name), bytes: len });
        }
        None => space.object_table += bytes(chunks),
    })?;
    let seat = |&(id, standing, chunks): &(PeerId, Standing, usize)| {
        let state = match standing {
            Standing::Joined => "joined",
            Standing::Open => "open",
            Standing::Closed => "closed",
            Standing::Gone => "gone",
        };
        Seat {
            id: id.to_string(),
            state,
            claimed_bytes: bytes(chunks),
            held_objects: 0,
            held_bytes: 0,
        }
    };
    let (mut seats, mut objects): (Vec<_>, _) = (tenants.iter().map(seat).collect(), Vec::new());
    let live = |peer: PeerId| {
        let at = tenants.binary_search_by_key(&peer.seat(), |it| it.0.seat()).ok();
        at.filter(|&at| tenants[at].0 == peer && tenants[at].1 != Standing::Gone)
    };
    let max_objects = region.objects(|entry, name, holders| {
        let (state, writer) = match entry.state {
            ObjectState::Unsealed(writer) if live(writer).is_some() => ("unsealed", Some(writer)),
            ObjectState::Unsealed(writer) => ("abandoned", Some(writer)),
            ObjectState::Sealed => ("sealed", None),
            ObjectState::Removed => ("removed", None),
        };
        let holders = holders.into_iter().filter_map(live).map(|at| {
            seats[at].held_objects += 1;
            seats[at].held_bytes = seats[at].held_bytes.saturating_add(entry.len);
            seats[at].id.clone()
        });
        let (name, writer) = (name.as_deref().map(text_of), writer.map(|it| it.to_string()));
        let (id, holders) = (entry.id.to_string(), holders.collect());
        objects.push(Object { id, name, bytes: entry.len, state, writer, holders });
    })?;
    Ok(Report {
        format: 1,
        path: text_of(path.as_os_str().as_encoded_bytes()),
        bytes: header.size,
        chunk_size: header.chunk_size as u64,
        persist: header.persist,
        in_use: region.is_in_use(),
        max_seats: header.seats,
        max_objects,
        space,
        seats,
        areas,
        objects,
    })
}

fn describe(report: &Report) -> String {
    let Report { path, space, seats, areas, objects, max_seats, .. } = report;
    let standing = match (report.persist, report.in_use) {
        (true, true) => "persistent, in use",
        (true, false) => "persistent, not in use",
        (false, true) => "in use",
        (false, false) => "left over by dead processes",
    };
    let (bytes, chunk) = (size(report.bytes), size(report.chunk_size));
    let mut text = format!("{path}: {bytes} in chunks of {chunk}, {standing}\n\nspace\n");
    let mut line = |line: std::fmt::Arguments<'_>| _ = writeln!(text, "{line}");
    let Space { free, seats: claimed, areas: kept, object_table, objects: used, .. } = *space;
    for (whose, bytes) in [
        ("free", free),
        ("seats", claimed),
        ("areas", kept),
        ("object table", object_table),
        ("objects", used),
    ] {
        line(format_args!("  {whose:<13}{:>10}", size(bytes)));
    }
    line(format_args!("\nseats: {} of {max_seats}", seats.len()));
    for Seat { id, state, claimed_bytes, held_objects, held_bytes } in seats {
        let (claimed, held) = (size(*claimed_bytes), size(*held_bytes));
        line(format_args!(
            "  {id:<13}{claimed:>10}  {state:<9}  objects held: {held_objects} ({held})"
        ));
    }
    line(format_args!("\nareas: {}", areas.len()));
    for Area { name, bytes } in areas {
        line(format_args!("  {:>23}  {name}", size(*bytes as u64)));
    }
    let most = report.max_objects.map_or(String::new(), |most| format!(" of {most}"));
    line(format_args!("\nobjects: {}{most}", objects.len()));
    for Object { id, name, bytes, state, writer, holders } in objects {
        let who = match writer {
            Some(writer) => format!("written by {writer}"),
            None if holders.is_empty() => String::new(),
            None => format!("held by {}", holders.join(" ")),
        };
        let (bytes, name) = (size(*bytes), name.as_deref().unwrap_or("(no name)"));
        line(format_args!("  {id:<13}{bytes:>10}  {state:<9}  {who:<16}  {name}"));
    }
    text
}
