use super::*;

fn check(text: &str, params: &[(&str, &str)]) -> String {
    let params = params.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    let request =
        JobRequest::new(FlowRequest { text: Some(text.into()), params, ..FlowRequest::default() });
    let (flow, diagnostics) = Flow::check(&request);
    assert_eq!(flow.is_none(), diagnostics.has_errors());
    diagnostics.render("f", text)
}

#[test]
fn a_finding_has_its_place_its_line_and_a_hint() {
    assert_eq!(
        check("# é\r\n\texec --bacth 1 -a true\r\nif x ok { abort }", &[]),
        "f:2:7: error: `exec` has no option --bacth\n  |  exec --bacth 1 -a true\n  |       ^\n  hint: did you mean `--batch`?\n\
         f:3:4: error: no step has the label `x`\n  | if x ok { abort }\n  |    ^\n  hint: write `x:` before a step"
    );
}

#[test]
fn each_kind_of_slip_is_found() {
    let deep = "{ ".repeat(33);
    let long = "wait 1;".repeat(2001);
    for (text, expected) in [
        ("", "1:1: error: the flow has no steps"),
        ("exce -a true", "1:1: error: `exce` is not a step"),
        ("exec -a 'true", "1:9: error: this ' is never closed"),
        ("exec -a\u{a0}true", r"1:8: error: the character \u{a0}"),
        ("exec -a \\ \ntrue", "1:9: error: this backslash quotes nothing"),
        ("parallel { ping -a", "1:10: error: this `{` is never closed"),
        ("ping -a }", "1:9: error: this `}` closes nothing"),
        ("exec -a echo { b }", "1:14: error: the step before this has not ended"),
        ("else { ping -a }", "1:1: error: `else` is not a step"),
        ("exec true", "1:1: error: no hosts are chosen"),
        ("exec -a", "1:1: error: the following required arguments"),
        ("exec -a -f x true", "1:12: error: invalid value 'x'"),
        ("exec -a --json true", "1:9: error: a step cannot have --json"),
        ("exec -a --pause 1 true", "1:1: error: a pause comes between batches"),
        ("exec -w 'a[1' true", "1:9: error: bad host set"),
        ("ping -a extra", "1:9: error: unexpected argument 'extra'"),
        ("push -a a b --match '('", "1:21: error: bad regex: unclosed group"),
        ("push -a a b --secret A=@f", "1:1: error: `push` takes no secret"),
        ("push -a a h:b", "1:11: error: this is a path on each chosen host"),
        ("push -a {host} b", "1:9: error: a source at the client is the same"),
        (
            "param version\npush -a a b/{verison}",
            "2:13: error: there is no parameter or output named `verison`",
        ),
        ("push -a a {each}", "1:11: error: this is not inside an `each`"),
        ("param p = ../x\npush -a a b/{p}", "2:11: error: {p} is `../x`"),
        ("param host\nping -a", "1:7: error: `host` is a path macro"),
        ("param a=1\nping -a", "1:1: error: this is not a parameter"),
        ("{ param a; ping -a }", "1:9: error: `a` is declared inside a block"),
        ("a: ping -a\na: ping -a", "2:1: error: `a` is already the label of line 1"),
        ("a-b: ping -a", "1:1: error: `a-b` cannot name a label"),
        ("if a ok { abort }\na: ping -a", "1:4: error: the step `a` comes later"),
        (
            "parallel { a: ping -a; ping -w @step:a:ok }",
            "1:32: error: the step `a` runs at the same time",
        ),
        ("a: { if a ok { abort } }", "1:9: error: the step `a` has not ended here"),
        ("a: ping -a; ping -w @step:a:faild", "1:21: error: `faild` is not a status"),
        ("a: ping -a; exec -a 'echo $a_output'", "1:21: error: the step `a` is no `exec`"),
        ("a: exec -a x; exec -a -l {a_output} y", "1:26: error: {a_output} is not known before"),
        (
            "a: exec -a x; if a output =~ '[' { abort }",
            "1:30: error: bad regex: unclosed character class",
        ),
        ("a: exec -a x; if a exit = 1 { abort }", "1:25: error: `=` is not a comparison"),
        ("a: exec -a x; if (a ok { abort }", "1:18: error: this `(` is never closed"),
        ("each -a { each -a { ping -a } }", "1:11: error: an `each` cannot be inside another"),
        (
            "each -a { a: exec -a x }; exec -a 'echo $a_output'",
            "1:35: error: the step `a` has an output for each host",
        ),
        ("retry exec -a x", "1:7: error: `retry` needs a number"),
        ("wait until ping -a", "1:6: error: `until` is not a time"),
        (
            "finally { ping -a }; finally { ping -a }",
            "1:22: error: this block already has a `finally`",
        ),
        ("param v\nexec -a echo {v}", "2:14: warning: {v} goes to the host as it is written"),
        ("exec -a grep 'a b' f", "1:9: warning: the words are joined"),
        ("param v\nexec -a rm \"$v\"", "2:12: warning: these quotes end here"),
        ("param v\nexec -a --argv rm $v", "2:19: warning: $v goes to the program as it is written"),
        ("param v\nexec -a --env A={w} x", "2:17: warning: {w} is no parameter"),
        ("param v\nif v == {w} { abort }", "2:4: error: there is no parameter or output named `w`"),
        ("a: ping -a; if a failed { abort }", "1:16: warning: a failure of `a` ends the flow"),
        ("param v\npush -a a b/$v", "2:11: warning: no shell reads this word"),
        (
            "param version\nexec -a 'rm \"$verison\"'",
            "2:9: warning: nothing in the flow sets $verison",
        ),
        ("param PATH\nping -a", "1:7: error: `PATH` is a variable that decides"),
        (&deep, "1:65: error: blocks can nest at most 32 deep"),
        (&long, "error: a flow can have at most 2000 steps"),
    ] {
        let found = check(text, &[]);
        assert!(found.contains(expected), "{text:.80}\nexpected {expected}, found:\n{found}");
    }
    assert!(check("param keep\nping -a", &[("kepe", "1")]).contains("did you mean `keep`?"));
}

#[test]
fn a_sound_flow_has_no_findings_with_or_without_its_values() {
    let text = "param n\nparam rate\nparam to\nparam dir = a/b
        retry {n} every {n} push -w {to} -f{n} --limit-rate={rate} --batch {n} --pause 1 h:{dir}/{date:%F} /{dir}/ --exclude '{x,y}'
        a: try exec -Nbw h --env 'J={\"a\":{n}}' find . -exec rm {} '\\;' '|' awk '{print}'
        if (a ok and not (a failed)) or a output =~ '({n})' { confirm }
        else
        { each -w @step:a:ok { b: wait 1m until ping -w {each}; pull -w {each}-db x{a_output} {each}:y } }
        finally { if b failed or dir == a { abort 'at {dir}' } }";
    assert_eq!(check(text, &[]), "");
    assert_eq!(check(text, &[("n", "2"), ("rate", "1MB/s"), ("to", "web[1-2]")]), "");
    assert!(check(text, &[("n", "2"), ("rate", "--delete")]).contains("invalid value '--delete'"));
}
