//! Measures how tightly the real scheduler packs, by Borg's cell compaction: the fewest machines, in a random order, on
//! which all but 0.2% of the tasks fit.

use covey_scheduler::{Candidate, Demand, FreeRoom, Machine, Request, Stacking};
use covey_types::HostId;
use covey_workload::{Offer, Resources};

const UNPLACED_SHARE: f64 = 0.002;
/// A trace's tasks may need more than its own machines, so there are this many of each.
const COPIES: usize = 2;

pub struct Trace {
    pub machines: Vec<Resources>,
    pub tasks: Vec<Resources>,
}

#[derive(Clone, Copy)]
pub enum Policy {
    Covey,
    /// The machine that is left with the least, summed over the shares of its resources.
    BestFit,
}

impl Trace {
    /// Reads the two CSV files of Alibaba's `openb`. A share of a GPU counts as a whole one.
    pub fn of_openb(nodes: &str, pods: &str) -> Result<Self, String> {
        Ok(Self { machines: read_rows(nodes, "gpu")?, tasks: read_rows(pods, "num_gpu")? })
    }

    pub fn without_named(&self) -> Self {
        let plain = |all: &[Resources]| {
            all.iter().map(|it| Resources { named: Default::default(), ..it.clone() }).collect()
        };
        Self { machines: plain(&self.machines), tasks: plain(&self.tasks) }
    }

    pub fn shuffled(&self, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut machines, mut tasks) =
            (vec![self.machines.clone(); COPIES].concat(), self.tasks.clone());
        random.shuffle(&mut machines);
        random.shuffle(&mut tasks);
        Self { machines, tasks }
    }

    pub fn machines_needed(&self, policy: Policy) -> usize {
        let counts = Vec::from_iter(self.lower_bound()..=self.machines.len());
        self.lower_bound() + counts.partition_point(|&count| !self.fits(policy, count))
    }

    /// The fewest machines whose CPUs and memory come to what the tasks ask for, if the largest of those go unplaced.
    pub fn lower_bound(&self) -> usize {
        let needed = |amount_of: fn(&Resources) -> u64| {
            let mut amounts = Vec::from_iter(self.tasks.iter().map(amount_of));
            amounts.sort_unstable();
            let total: u64 = amounts[..amounts.len() - self.may_go_unplaced()].iter().sum();
            let sums_before = self
                .machines
                .iter()
                .scan(0, |sum, machine| Some(std::mem::replace(sum, *sum + amount_of(machine))));
            sums_before.take_while(|&sum| sum < total).count()
        };
        needed(|it| it.millicpus).max(needed(|it| it.memory_bytes))
    }

    fn may_go_unplaced(&self) -> usize {
        (self.tasks.len() as f64 * UNPLACED_SHARE) as usize
    }

    /// Places the tasks one at a time, in their order.
    fn fits(&self, policy: Policy, count: usize) -> bool {
        let machine = |resources: &Resources| Machine {
            offer: Offer { resources: resources.clone(), ..Offer::default() },
            ..Machine::default()
        };
        let mut machines = Vec::from_iter(self.machines[..count].iter().map(machine));
        let mut is_unplaced = |task: &&Resources| {
            let demand = Demand { resources: (*task).clone(), ..Demand::default() };
            let chosen = match policy {
                Policy::Covey => choose(machines.iter(), &demand, 1).pop(),
                Policy::BestFit => best_fit(&machines, &demand),
            };
            chosen.map(|at| machines[at].promise(&demand)).is_none()
        };
        self.tasks.iter().filter(&mut is_unplaced).nth(self.may_go_unplaced()).is_none()
    }
}

/// The places of the machines that the real scheduler chooses, for as many of `count` instances as fit.
pub(crate) fn choose<'a>(
    machines: impl Iterator<Item = &'a Machine>,
    demand: &'a Demand,
    count: usize,
) -> Vec<usize> {
    let candidate = |(at, machine)| Candidate {
        host: HostId(at as u32),
        machine,
        free_room: FreeRoom::UNLIMITED,
        domains: Vec::new(),
        missed_preferences: 0,
        siblings: 0,
        has_artifacts: true,
    };
    let request = Request {
        demand,
        count,
        instances_by_domain: Vec::new(),
        may_sample: true,
        stacking: Stacking::Last,
    };
    covey_scheduler::place(request, machines.enumerate().map(candidate))
        .iter()
        .map(|host| host.0 as usize)
        .collect()
}

fn best_fit(machines: &[Machine], demand: &Demand) -> Option<usize> {
    let left = |machine: &Machine| {
        let share = |amount_of: &dyn Fn(&Resources) -> u64| {
            let offered = amount_of(&machine.offer.resources);
            (offered - amount_of(&machine.promised.resources) - amount_of(&demand.resources)) as f64
                / offered.max(1) as f64
        };
        share(&|it| it.millicpus)
            + share(&|it| it.memory_bytes)
            + share(&|it| it.units("gpu").into())
    };
    let fitting =
        machines.iter().enumerate().filter(|(_, machine)| machine.room_for(demand).is_ok());
    fitting
        .map(|(at, machine)| (left(machine), at))
        .min_by(|one, other| one.0.total_cmp(&other.0))
        .map(|(_, at)| at)
}

fn read_rows(text: &str, gpu_column: &str) -> Result<Vec<Resources>, String> {
    let mut lines = text.lines();
    let header = Vec::from_iter(lines.next().unwrap_or_default().split(','));
    let read = |line: &str| {
        let number = |name: &str| {
            let field = line.split(',').nth(header.iter().position(|&it| it == name)?)?;
            field.parse::<u64>().ok()
        };
        let gpus = Some(number(gpu_column)? as u32)
            .filter(|&count| count > 0)
            .map(|count| ("gpu".into(), count));
        Some(Resources {
            millicpus: number("cpu_milli")?,
            memory_bytes: number("memory_mib")? << 20,
            named: gpus.into_iter().collect(),
        })
    };
    lines
        .map(|line| {
            read(line).ok_or_else(|| {
                format!("this row lacks cpu_milli, memory_mib or {gpu_column}: {line}")
            })
        })
        .collect()
}
