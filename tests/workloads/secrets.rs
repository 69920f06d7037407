//! Stored secrets.

use super::*;

impl Fleet {
    #[track_caller]
    fn set_secret(&self, value: &str) -> Ended {
        fs::write(self.path("value"), format!("\u{feff}{value}\r\n")).unwrap();
        let ended = self.covey("secret set WORD value");
        fs::remove_file(self.path("value")).unwrap();
        ended
    }
}

#[test]
fn a_service_gets_its_secret_which_is_nowhere_plain_and_rolls_when_it_changes() {
    let mut fleet = Fleet::start(2);
    fleet.apply_zones("[zone.far]\nrelays = 'h1'\nhosts = 'h2'");
    let task = "command = 'echo \"$WORD has ${#WORD}\"; exec sleep 1000'\nsecrets = ['WORD']\nhealth.command = 'echo $WORD; [ ${#WORD} -lt 20 ]'";
    fleet.deploy("w", "hosts = 'h2'", task).refuses("admin has no secret named WORD");
    fleet.set_secret("stored-one").exits(0);
    fleet.covey("deploy w.toml").exits(0);
    assert_says(&fleet.covey("workload logs w").stdout, "*** has 10");
    assert_says(&fleet.run(&["shell", "w/0", "--", "echo $WORD"]).exits(0).stdout, "stored-one");
    assert_says(&fleet.covey("job replay last").stdout, "***");

    assert_says(&fleet.set_secret("stored-one").exits(0).stdout, "has this value already");
    assert_says(
        &fleet.set_secret("stored-second").exits(0).stdout,
        "w is healthy with it, as version 2",
    );
    fleet.covey("deploy w.toml").exits(0);
    assert_eq!(fleet.shown("w", "version healthy"), "2 true");
    assert_says(&fleet.covey("workload logs w").stdout, "*** has 13");
    fs::write(fleet.path("long"), "stored-and-far-too-long").unwrap();
    fleet.covey("secret set WORD long --detach").exits(0);
    fs::remove_file(fleet.path("long")).unwrap();
    wait_for("its check to fail", || {
        fleet.shown("w", "error").contains("and printed: ***").then_some(())
    });

    fleet.kill_master();
    fleet.start_master();
    fleet.covey("secret remove WORD").refuses("the workload w uses WORD");
    assert_eq!(file_containing(&fleet.path(""), b"stored-", &[]), None);
    fleet.covey("workload stop w").exits(0);
    fleet.covey("secret remove WORD").exits(0);
    assert_eq!(fleet.covey("secret list --json").stdout, "");
}

#[test]
fn only_its_owners_work_gets_a_secret_also_on_a_schedule() {
    let fleet = Fleet::start(1);
    fleet.add_user("ann", &["--can", "exec,deploy", "--hosts", "h*", "--as", "*"]);
    fleet.set_secret("scheduled-word").exits(0);
    fs::write(
        fleet.path("f.flow"),
        "exec -a --secret WORD 'echo $WORD has $(echo $WORD | wc -c)'\n",
    )
    .unwrap();
    fleet.run(&["schedule", "add", "s", "--cron", "@yearly", "f.flow"]).exits(0);
    assert_says(&fleet.covey("schedule run s").exits(0).stdout, "*** has 15");
    assert_nowhere(&fleet, "scheduled-word", &[]);

    for words in ["run f.flow", "exec -a --secret WORD true", "batch -a --secret WORD -- true"] {
        fleet
            .run_as("ann", &Vec::from_iter(words.split(' ')))
            .refuses("ann has no secret named WORD");
    }
    assert_eq!(fleet.run_as("ann", &["secret", "list", "--json"]).exits(0).stdout, "");
    fleet.covey("secret remove WORD").exits(0);
    assert_says(&fleet.covey("schedule run s").stderr, "no secret named WORD");
}

#[test]
fn a_value_that_breaks_a_service_is_a_failure_and_is_what_its_next_start_gets() {
    let fleet = Fleet::start(1);
    fleet.set_secret("right").exits(0);
    let task = "command = 'echo $COVEY_INDEX $WORD $$ >>$FLEET/starts; [ $WORD = right -o -e $FLEET/lenient ] && exec sleep 1000'\nsecrets = ['WORD']";
    fleet.write_workload("w", "", task, "within = '8s'\nhealthy_for = '3s'");
    fleet.covey("deploy w.toml").exits(0);
    let pid = fleet.pids(1).remove(0);
    assert_says(&fleet.set_secret("wrong").exits(1).stderr, "w has not taken the new value");
    fleet.wait_to_show("w", "version healthy", "1 true");
    fs::write(fleet.path("lenient"), "").unwrap();
    fs::write(fleet.path("starts"), "").unwrap();
    kill(&pid);
    fleet.pids(1);
    assert_says(&fs::read_to_string(fleet.path("starts")).unwrap(), "0 wrong");
}

#[test]
fn an_owner_cannot_enter_an_instance_that_has_an_admins_secret() {
    let fleet = Fleet::start(1);
    fleet.add_user("ann", &["--can", "shell,deploy", "--hosts", "h*", "--as", "*"]);
    fleet.write_workload("w", "priority = 'batch'", "command = 'exec sleep 1000'", "");
    fleet.run_as("ann", &["deploy", "w.toml"]).exits(0);
    fleet.set_secret("the-admins").exits(0);
    fleet.deploy("w", "", "command = 'exec sleep 1000'\nsecrets = ['WORD']").exits(0);
    fleet.run_as("ann", &["shell", "w/0", "--", "true"]).refuses("holds secrets of admin");
}
