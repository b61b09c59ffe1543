//! Progress on a terminal: a line for each host that says its phase, and a byte bar for each transfer.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle, TermLike};

use super::margin::WithMargin;
use super::{Detail, Fit, lines, printable};
use crate::error::first_line;
use crate::event::{Event, Progress};
use crate::mutex;
use crate::names::HostName;

const HOST: &str = "{spinner:.cyan} {prefix:.bold} {bar:16.cyan/blue} {pos:>3}/{len:<3} {wide_msg}";
const TRANSFER: &str = "    {bar:16.green/blue} {bytes:>10}/{total_bytes:<10} {bytes_per_sec:>12} {wide_msg}";
const STATUS: &str = "{spinner:.cyan} {elapsed:>4} {wide_msg}";

const REDRAWS_A_SECOND: u8 = 20;

pub struct Live {
    screen: MultiProgress,
    /// The terminal under `screen`, for the lines that stay.
    term: Arc<dyn TermLike>,
    detail: Detail,
    bars: Mutex<Bars>,
}

#[derive(Default)]
struct Bars {
    status: Option<ProgressBar>,
    /// Each host's bar. The key None stands for the cluster as a whole.
    hosts: BTreeMap<Option<HostName>, ProgressBar>,
    transfers: BTreeMap<(Option<HostName>, String), ProgressBar>,
}

fn styled(bar: ProgressBar, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    bar.with_style(style.progress_chars("=> ").tick_chars("⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏✓"))
}

impl Live {
    pub fn new(detail: Detail, term: impl TermLike + Clone + 'static) -> Self {
        let target = ProgressDrawTarget::term_like_with_hz(Box::new(WithMargin::new(term.clone())), REDRAWS_A_SECOND);
        Self { screen: MultiProgress::with_draw_target(target), term: Arc::new(term), detail, bars: Mutex::default() }
    }

    pub fn show(&self, event: &Event) {
        let mut bars = mutex::lock(&self.bars);
        let lasting = matches!(
            event,
            Event::Warning { .. } | Event::Step { state: Progress::Failed, .. } | Event::Step { undo: true, .. }
        );
        if let Some(line) = lines::describe(event, self.detail).filter(|_| lasting || self.detail == Detail::Verbose) {
            let write = || Fit::Screen.lines(&line).lines().try_for_each(|line| self.term.write_line(line));
            // A closed terminal must not stop a run halfway.
            let _ = self.screen.suspend(|| write().and_then(|()| self.term.flush()));
        }
        match event {
            Event::Status { message } => self.status(&mut bars).set_message(message.clone()),
            Event::Warning { .. } => {}
            Event::Begin { hosts, cluster } => self.begin(&mut bars, hosts, *cluster),
            Event::Step { host, phase, action, target, state, undo, bookkeeping, .. } => {
                self.status(&mut bars).inc(u64::from(*state == Progress::Done));
                let Some(bar) = bars.hosts.get(host) else { return };
                let target = printable(&first_line(target));
                match state {
                    Progress::Started if *bookkeeping => {}
                    Progress::Started => bar.set_message(format!("{phase}: {action} {target}")),
                    Progress::Failed => bar.set_message(format!("{phase}: {action} {target} failed")),
                    Progress::Done if *undo => {}
                    Progress::Done if Some(bar.position() + 1) == bar.length() => bar.finish_with_message("done"),
                    Progress::Done => bar.inc(1),
                }
            }
            Event::Transfer { host, what, done, total } => {
                let key = (host.clone(), what.clone());
                if Some(*done) == *total {
                    bars.transfers.remove(&key).iter().for_each(ProgressBar::finish_and_clear);
                    return;
                }
                let above = bars.hosts.get(host).filter(|_| host.is_some()).cloned();
                if above.is_none() && host.is_some() {
                    return;
                }
                let bar = bars.transfers.entry(key).or_insert_with(|| {
                    let bar = styled(ProgressBar::new(total.unwrap_or(0)), TRANSFER).with_message(what.clone());
                    match &above {
                        Some(above) => self.screen.insert_after(above, bar),
                        None => self.screen.add(bar),
                    }
                });
                bar.set_position(*done);
            }
        }
    }

    fn status<'a>(&self, bars: &'a mut Bars) -> &'a ProgressBar {
        bars.status.get_or_insert_with(|| {
            let bar = self.screen.add(styled(ProgressBar::no_length(), STATUS));
            bar.enable_steady_tick(Duration::from_millis(120));
            bar
        })
    }

    fn begin(&self, bars: &mut Bars, hosts: &BTreeMap<HostName, usize>, cluster: usize) {
        let status = self.status(bars);
        status.set_length((hosts.values().sum::<usize>() + cluster) as u64);
        status.set_style(styled(ProgressBar::hidden(), "{spinner:.cyan} {elapsed:>4} {percent}% of the plan").style());
        // A host may take two rows, with its transfer. Hosts that do not fit count only towards the overall percentage.
        let room = usize::from(self.term.height()).saturating_sub(4) / 2;
        let width = hosts.keys().map(|host| host.as_str().len()).max().unwrap_or(0).max("cluster".len());
        let rows = hosts
            .iter()
            .take(room)
            .map(|(host, steps)| (Some(host.clone()), *steps))
            .chain((cluster > 0).then_some((None, cluster)));
        for (host, steps) in rows {
            let name = format!("{:width$}", host.as_ref().map_or("cluster", HostName::as_str));
            let bar =
                self.screen.add(styled(ProgressBar::new(steps as u64), HOST).with_prefix(name).with_message("waiting"));
            bar.enable_steady_tick(Duration::from_millis(120));
            bars.hosts.insert(host, bar);
        }
    }

    /// Clears the display, and draws nothing more.
    pub fn close(&self) {
        self.clear();
        self.screen.set_draw_target(ProgressDrawTarget::hidden());
    }

    pub fn clear(&self) {
        let bars = std::mem::take(&mut *mutex::lock(&self.bars));
        for bar in bars.status.into_iter().chain(bars.hosts.into_values()).chain(bars.transfers.into_values()) {
            bar.finish_and_clear();
            self.screen.remove(&bar);
        }
        let _ = self.screen.clear();
    }
}

#[cfg(test)]
mod tests {
    use indicatif::InMemoryTerm;

    use super::*;

    #[test]
    fn ctrl_c_leaves_only_the_warning_on_the_screen() {
        let term = InMemoryTerm::new(24, 80);
        let live = Live::new(Detail::Normal, term.clone());
        let hosts = ["m1", "w1"].map(|name| (name.parse().unwrap(), 5)).into();
        live.show(&Event::Begin { hosts, cluster: 0 });
        let message = "stopping once the steps in flight have ended; interrupt again to leave at once".to_owned();
        let draw = || mutex::lock(&live.bars).hosts.values().for_each(ProgressBar::force_draw);
        draw();
        // The terminal itself echoes each Ctrl-C.
        term.write_str("^C").unwrap();
        live.show(&Event::Warning { message });
        draw();
        assert_eq!(term.contents().lines().filter(|line| line.ends_with("waiting")).count(), 2, "{}", term.contents());
        term.write_str("^C").unwrap();
        live.close();
        insta::assert_snapshot!(term.contents(), @r"
        warning: stopping once the steps in flight have ended; interrupt again to leave
          at once
        ");
    }
}
