//! kpush against real hosts: `cargo test --test lab [-- FILTER]`, as root. See docs/lab.md.

mod harness;
mod scenarios;

fn main() -> std::process::ExitCode {
    harness::runner::run(scenarios::all(), scenarios::LONG)
}
