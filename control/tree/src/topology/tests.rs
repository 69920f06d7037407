use super::*;

const TREE: &str = r#"
[zone.shenzhen]
relays = "sz-relay[1-2]"
hosts = "sz-web[1-900],10.9.0.1,2001:0DB8:0::1"
weights = { sz-relay1 = 3 }
rate = "200MB/s"

[zone.dmz]
parent = "shenzhen"
relays = "bastion"
cidrs = ["172.16.0.0/24"]
dial = "down"
addresses = { bastion = "10.1.9.9:7442" }
transport = "tcp"
"#;

fn tree() -> Topology {
    TREE.parse().unwrap()
}

#[test]
fn a_name_beats_an_ip_and_an_ip_a_network() {
    let (tree, position) = (tree(), |zone, is_relay| TreePosition { zone, is_relay });
    for (name, ips, expected) in [
        ("SZ-Relay2", "172.16.0.9", position(1, true)),
        ("sz-web900", "", position(1, false)),
        ("other", "172.16.0.9 10.9.0.1", position(1, false)),
        ("other", "::1 172.16.0.255", position(2, false)),
        ("other", "2001:db8::1", position(1, false)),
        ("other", "172.16.1.0", position(0, false)),
    ] {
        let ips = Vec::from_iter(ips.split_whitespace().map(|ip| ip.parse().unwrap()));
        assert_eq!(tree.position_of(name, &ips), expected, "{name} {ips:?}");
    }
    let allowed = |own| {
        [None, Some(position(1, true)), Some(position(1, false)), Some(position(2, true))]
            .map(|it| tree.allows(own, it))
    };
    assert_eq!(allowed(position(1, true)), [true, false, false, false]);
    assert_eq!(allowed(position(2, true)), [false, true, false, false]);
    assert_eq!(allowed(position(2, false)), [false, false, false, true]);
    assert_eq!(
        [position(2, false), position(2, true)].map(|it| tree.way_to(it)),
        [vec![1, 2], vec![1]]
    );
}

#[test]
fn each_fault_is_named_with_its_line() {
    for (old, new, expected) in [
        (
            "rate = \"200MB/s\"",
            "parent = \"dmz\"",
            "line 9: these parents form a cycle: dmz → shenzhen → dmz",
        ),
        ("\"shenzhen\"", "\"shenzen\"", "line 9: the parent of dmz, \"shenzen\", is not a zone"),
        ("dial", "dail", "line 12: unknown field `dail`"),
        ("\"down\"", "\"both\"", "line 12: unknown variant `both`"),
        (
            "cidrs = [\"172.16.0.0/24\"]",
            "hosts = \"SZ-web[899-901]\"",
            "line 11: sz-web[899-900] are in two zones, shenzhen and dmz",
        ),
        (
            "rate = \"200MB/s\"",
            "cidrs = \"172.16.0.128/25\"",
            "line 11: 172.16.0.0/24 overlaps 172.16.0.128/25",
        ),
        ("relays = \"bastion\"", "", "line 8: the zone dmz needs relays"),
        ("\"bastion\"", "\"10.1.9.9\"", "line 10: give the relay 10.1.9.9 by name"),
        (
            "sz-relay1 = 3",
            "sz-relay3 = 3",
            "line 5: \"sz-relay3\" is not one of this zone's relays",
        ),
        (
            "[1-900]",
            "*",
            "line 4: \"sz-web*,10.9.0.1,2001:0DB8:0::1\" must be only names and ranges",
        ),
        ("200MB/s", "fast", "line 6: `fast` is not a rate"),
        (":7442", ":x", "line 13: \"10.1.9.9:x\" is not an address"),
        ("transport = \"tcp\"", "proxy = \"socks5://u:p@h:1\"", "line 14: a proxy is written"),
        ("zone.shenzhen", "zone.root", "line 6: the root has no rate"),
    ] {
        let error = TREE.replace(old, new).parse::<Topology>().unwrap_err().to_string();
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn the_way_a_file_is_saved_changes_nothing() {
    let saved = format!("\u{feff}# 深圳\r\n{}", TREE.replace('\n', "\r\n"));
    assert_eq!((saved.parse(), "".parse()), (Ok(tree()), Ok(Topology::default())));
}

#[test]
fn a_difference_names_what_is_added_removed_and_changed() {
    let (kept, _) = TREE.split_once("[zone.dmz]").unwrap();
    let text = kept.replace("1-900", "3-901").replace("= 3", "= 0") + "[zone.lab]\nrelays = 'a'";
    assert_eq!(
        text.parse::<Topology>().unwrap().changes_from(&tree()),
        [
            "+ lab: add relays a",
            "~ shenzhen: add hosts sz-web901",
            "~ shenzhen: remove hosts sz-web[1-2]",
            "~ shenzhen: weight of sz-relay1 3 → 0",
            "- dmz"
        ]
    );
    assert!(tree().changes_from(&tree()).is_empty());
}
