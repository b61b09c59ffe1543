//! `include_dir!` cannot tell Cargo what it read, so this does.

fn main() {
    println!("cargo::rerun-if-changed=playbooks");
    println!("cargo::rerun-if-changed=templates");
}
