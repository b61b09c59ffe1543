//! The provider `command`: the operator's program, asked to `list`, `create` or `delete`. docs/providers.md has the
//! protocol.

use serde_json::json;

use super::tool::Tool;
use super::{Listed, Marked, user_data};
use crate::error::Result;

pub async fn list(tool: &Tool<'_>, prefix: &str) -> Result<Vec<Listed>> {
    let mut listed: Vec<Listed> = tool.ask(&words(tool, "list"), &[("KPUSH_MACHINE_PREFIX", prefix)]).await?;
    // In a shell, nothing is more easily printed as "" than as null.
    for Listed { mark, id, address, node_ip, key, .. } in &mut listed {
        for text in [mark, id, address, node_ip, key] {
            text.take_if(|text| text.is_empty());
        }
    }
    Ok(listed)
}

pub async fn create(tool: &Tool<'_>, machine: Marked<'_>, keys: &[String]) -> Result<()> {
    exists(tool, machine).await?;
    let settings = &tool.group.machines;
    let (cpus, memory, lines) = (settings.cpus.to_string(), settings.memory.to_string(), keys.join("\n"));
    let disk = settings.disk.map(|size| size.to_string()).unwrap_or_default();
    let variables = [
        ("KPUSH_MACHINE_NAME", machine.name),
        ("KPUSH_MACHINE_MARK", machine.mark),
        ("KPUSH_MACHINE_CPUS", &cpus),
        ("KPUSH_MACHINE_MEMORY_MIB", &memory),
        ("KPUSH_MACHINE_DISK_GIB", &disk),
        ("KPUSH_MACHINE_IMAGE", settings.image.as_deref().unwrap_or_default()),
        ("KPUSH_MACHINE_USER", user_data::user(tool.group)),
        ("KPUSH_MACHINE_PUBLIC_KEYS", &lines),
    ];
    tool.tell(&words(tool, "create"), &variables, &user_data::render(tool.group, machine.name, keys, json!({}))).await
}

pub async fn delete(tool: &Tool<'_>, machine: Marked<'_>) -> Result<()> {
    if !exists(tool, machine).await? {
        return Ok(());
    }
    let variables = [("KPUSH_MACHINE_NAME", machine.name), ("KPUSH_MACHINE_MARK", machine.mark)];
    tool.tell(&words(tool, "delete"), &variables, "").await
}

/// Fails if a stranger's machine has the name, so that even a script that checks no mark is not let near it.
async fn exists(tool: &Tool<'_>, machine: Marked<'_>) -> Result<bool> {
    let mut namesakes = list(tool, machine.name).await?;
    namesakes.retain(|listed| listed.name == machine.name);
    namesakes.iter().try_for_each(|listed| machine.claim(listed.mark.as_deref()))?;
    Ok(!namesakes.is_empty())
}

fn words<'a>(tool: &Tool<'a>, verb: &'a str) -> Vec<&'a str> {
    tool.group.machines.command.iter().flatten().map(String::as_str).chain([verb]).collect()
}
