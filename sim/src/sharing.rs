//! Measures how many machines sharing saves: a day of production, by recorded series of its usage, with batch work in what
//! it leaves idle. The estimator, the ledgers, placement and the choice of evictions are the real ones.

use covey_scheduler::{Claim, Demand, Ledger};
use covey_types::JobId;
use covey_workload::{
    Estimator, Evictable, Load, Offer, Priority, Reclaiming, Resources, choose_evictions,
};

use crate::packing::choose;

const MACHINE: Load = Load { millicpus: 32_000, memory_bytes: 128_000_000_000 };
/// A series at 100% uses this fraction of a machine.
const SERIES_PER_MACHINE: f64 = 4.0;
/// An owner asks for this much more than their instance's peak, as `workload show` would suggest.
const HEADROOM: f64 = 1.25;
/// In Borg's paper, production has 70% of the CPUs that are allocated, and 85% of the memory that is used.
const BATCH_CPUS_PER_PRODUCTION_CPU: f64 = 30.0 / 70.0;
const BATCH_BYTES_PER_PRODUCTION_BYTE: f64 = 15.0 / 85.0;
/// A batch's instance asks for one CPU, and needs it for this long on average.
const BATCH_MINUTES: f64 = 30.0;
const MINUTES_PER_SAMPLE: usize = 5;
/// Nothing is counted until reservations have had time to decay.
const WARM_UP_MINUTES: usize = 60;

pub struct Scenario<'a> {
    /// One for each production instance. Its usage steps from one sample to the next.
    pub series: &'a [Vec<Load>],
    pub reclaiming: Reclaiming,
    pub batch_memory: BatchMemory,
}

#[derive(Clone, Copy)]
pub enum BatchMemory {
    AsInBorg,
    /// An instance asks for the same share of a machine's memory as of its CPUs.
    AsTheMachines,
}

pub struct Outcome {
    pub machines_apart: usize,
    /// The fewest on which the batch work gets as much done in the day as it does on its own machines.
    pub machines_shared: usize,
    /// On those, for each hour that a batch instance has run.
    pub evictions_per_hour: f64,
}

#[derive(Clone, Default)]
struct Machine {
    ledger: Ledger,
    /// The place of each production instance's series, with its estimator.
    production: Vec<(usize, Estimator)>,
    batch: Vec<BatchInstance>,
}

#[derive(Clone)]
struct BatchInstance {
    id: JobId,
    done_minutes: f64,
    needed_minutes: f64,
}

#[derive(Default)]
struct Day {
    /// Without what evicted instances had done.
    done_minutes: f64,
    running_minutes: usize,
    evictions: usize,
    minutes: usize,
}

/// Reads lines of two percentages: of CPU, and of memory.
pub fn parse_series(text: &str) -> Result<Vec<Load>, String> {
    let sample = |line: &str| {
        let mut shares = line.split_whitespace().map(|word| {
            word.parse::<f64>().ok().map(|percent| percent / 100.0 / SERIES_PER_MACHINE)
        });
        let (cpu, memory) = (shares.next()??, shares.next()??);
        Some(Load {
            millicpus: (cpu * MACHINE.millicpus as f64) as u64,
            memory_bytes: (memory * MACHINE.memory_bytes as f64) as u64,
        })
    };
    text.lines()
        .map(|line| sample(line).ok_or_else(|| format!("this line is not two numbers: {line}")))
        .collect()
}

impl Scenario<'_> {
    pub fn run(&self) -> Outcome {
        let requests = Vec::from_iter(self.series.iter().map(|it| request_for(it)));
        let wanted = requests.iter().copied().sum::<Load>().millicpus as f64 / 1000.0
            * BATCH_CPUS_PER_PRODUCTION_CPU;
        let batch = claim(
            Priority::Batch,
            Load { millicpus: 1000, memory_bytes: self.batch_bytes(wanted) },
        );
        let for_production = (1..)
            .find(|&count| self.place_production(&requests, count).is_some())
            .expect("each fits a machine");
        let per_machine = empty_machine()
            .ledger
            .machine_for(&batch)
            .and_then(|it| it.room_for(&batch.demand))
            .expect("it fits a machine");
        let machines_apart = for_production + (wanted / f64::from(per_machine)).ceil() as usize;

        let day_on = |count| {
            self.place_production(&requests, count).map(|machines| self.run_day(machines, &batch))
        };
        let counts = Vec::from_iter(for_production..machines_apart);
        let too_few = counts.partition_point(|&count| {
            day_on(count).is_none_or(|day| day.done_minutes < wanted * day.minutes as f64)
        });
        let day = day_on(for_production + too_few).unwrap_or_default();
        Outcome {
            machines_apart,
            machines_shared: for_production + too_few,
            evictions_per_hour: day.evictions as f64 / (day.running_minutes as f64 / 60.0),
        }
    }

    /// What a batch's instance asks for, if this many run at once.
    fn batch_bytes(&self, instances: f64) -> u64 {
        let mean_bytes = |series: &Vec<Load>| {
            series.iter().copied().sum::<Load>().memory_bytes as f64 / series.len() as f64
        };
        match self.batch_memory {
            BatchMemory::AsInBorg => {
                (self.series.iter().map(mean_bytes).sum::<f64>() * BATCH_BYTES_PER_PRODUCTION_BYTE
                    / instances
                    * HEADROOM) as u64
            }
            BatchMemory::AsTheMachines => MACHINE.memory_bytes * 1000 / MACHINE.millicpus,
        }
    }

    fn place_production(&self, requests: &[Load], count: usize) -> Option<Vec<Machine>> {
        let mut machines = vec![empty_machine(); count];
        for (number, &request) in requests.iter().enumerate() {
            let claim = claim(Priority::Production, request);
            let at = choose(
                machines.iter().flat_map(|it| it.ledger.machine_for(&claim)),
                &claim.demand,
                1,
            )
            .pop()?;
            machines[at].ledger.insert(JobId(number as u64), claim);
            machines[at].production.push((number, Estimator::new(self.reclaiming, request)));
        }
        Some(machines)
    }

    /// The queue of batch work never runs dry.
    fn run_day(&self, mut machines: Vec<Machine>, batch: &Claim) -> Day {
        let (mut day, mut random, mut last_id) =
            (Day::default(), fastrand::Rng::with_seed(1), self.series.len() as u64);
        let samples = self.series.iter().map(Vec::len).min().unwrap_or(0);
        for minute in 0..samples * MINUTES_PER_SAMPLE {
            if minute == WARM_UP_MINUTES {
                day = Day::default();
            }
            day.minutes += 1;
            for machine in &mut machines {
                machine.run_minute(
                    |number| self.series[number][minute / MINUTES_PER_SAMPLE],
                    batch,
                    &mut day,
                );
            }
            for at in choose(
                machines.iter().flat_map(|it| it.ledger.machine_for(batch)),
                &batch.demand,
                1_000_000,
            ) {
                last_id += 1;
                let needed_minutes = BATCH_MINUTES * (0.5 + random.f64());
                machines[at].ledger.insert(JobId(last_id), batch.clone());
                machines[at].batch.push(BatchInstance {
                    id: JobId(last_id),
                    done_minutes: 0.0,
                    needed_minutes,
                });
            }
        }
        day
    }
}

impl Machine {
    /// Batch instances share the CPU time that production leaves, and each uses all the memory that it has asked for.
    fn run_minute(&mut self, usage_of: impl Fn(usize) -> Load, batch: &Claim, day: &mut Day) {
        self.production
            .iter_mut()
            .for_each(|(number, estimator)| estimator.note(60_000, usage_of(*number)));
        self.ledger.set_reserved(
            self.production
                .iter()
                .map(|(number, estimator)| (JobId(*number as u64), estimator.reserved())),
        );
        let left =
            MACHINE.zip(self.production.iter().map(|it| usage_of(it.0)).sum(), u64::saturating_sub);
        let bytes = batch.demand.resources.memory_bytes;
        let evictable = |it: &BatchInstance| Evictable {
            id: it.id,
            priority: batch.priority,
            requested_bytes: bytes,
            used_bytes: bytes,
        };
        let short_bytes = (bytes * self.batch.len() as u64).saturating_sub(left.memory_bytes);
        let evicted = choose_evictions(self.batch.iter().map(evictable).collect(), short_bytes);
        for lost in
            self.batch.extract_if(.., |it| evicted.iter().any(|evicted| evicted.id == it.id))
        {
            self.ledger.remove(lost.id);
            day.done_minutes -= lost.done_minutes;
            day.evictions += 1;
        }
        let speed = (left.millicpus as f64 / 1000.0 / self.batch.len() as f64).min(1.0);
        for instance in &mut self.batch {
            instance.done_minutes += speed;
            day.done_minutes += speed;
            day.running_minutes += 1;
        }
        self.batch
            .extract_if(.., |it| it.done_minutes >= it.needed_minutes)
            .for_each(|it| self.ledger.remove(it.id));
    }
}

fn request_for(series: &[Load]) -> Load {
    let peak = series.iter().fold(Load::default(), |peak, &sample| peak.zip(sample, u64::max));
    peak.zip(MACHINE, |peak, most| ((peak as f64 * HEADROOM) as u64).min(most))
}

fn resources(load: Load) -> Resources {
    Resources { millicpus: load.millicpus, memory_bytes: load.memory_bytes, ..Resources::default() }
}

fn claim(priority: Priority, request: Load) -> Claim {
    Claim {
        priority,
        demand: Demand { resources: resources(request), ..Demand::default() },
        ..Claim::default()
    }
}

fn empty_machine() -> Machine {
    let mut machine = Machine::default();
    machine.ledger.set_offer(Offer { resources: resources(MACHINE), ..Offer::default() });
    machine
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_production_leaves_idle_saves_machines() {
        let machines = |usual: &str| {
            let series = vec![
                parse_series(&format!("80 80\n{}", format!("{usual}\n").repeat(24)))
                    .unwrap();
                28
            ];
            let scenario = Scenario {
                series: &series,
                reclaiming: Reclaiming { cpu_margin: 0.25, ..Reclaiming::default() },
                batch_memory: BatchMemory::AsTheMachines,
            };
            let outcome = scenario.run();
            (outcome.machines_apart, outcome.machines_shared)
        };
        assert_eq!(["80 80", "20 20"].map(machines), [(10, 10), (10, 7)]);
    }
}
