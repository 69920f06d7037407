//! Artifacts by `curl`.

use std::fs;

use crate::support::*;

#[test]
fn an_upload_resumes_and_comes_back_as_it_went() {
    if !has_curl() {
        return;
    }
    let fleet = Fleet::start(1);
    let (api, bytes) = (fleet.api("admin"), fleet.write_source(MIB));
    let path = format!("/v1/artifacts/team%2Fapp:1?file_name=copy&blake3={}", blake3::hash(&bytes));
    fs::write(fleet.path("start"), &bytes[..1000]).unwrap();
    assert_eq!(
        api.json(&path, &["-T", "start", "-H", &format!("Content-Range: bytes 0-999/{MIB}")])["received_bytes"],
        1000
    );
    assert_eq!(api.json("/v1/artifacts/team%2Fapp:1/upload", &[])["received_bytes"], 1000);
    api.refuses(&path, &["-T", "source", "-C", "2000"], 409, "only the first 1000 bytes");
    assert_eq!(api.json(&path, &["-T", "source", "-C", "1000"])["size_bytes"], MIB);
    api.refuses(&path, &["-T", "start"], 400, "not the one given");
    api.refuses("/v1/artifacts/team%2Fapp:1", &["-T", "start"], 409, "never changes");
    fleet.covey("push -a artifact://team/app:1 ./").exits(0);
    fleet.assert_holds(1, &bytes);
    assert_eq!(api.ask("/v1/artifacts/team%2Fapp:1/content", &["-o", "got"]).0, 200);
    assert!(fs::read(fleet.path("got")).unwrap() == bytes);

    fleet.put_version("1");
    assert_eq!(api.ask("/v1/artifacts/app:1/content", &["-o", "app.tar"]).0, 200);
    let again = api.json("/v1/artifacts/app:2?unpack=tar", &["-T", "app.tar"]);
    assert_eq!(again["blake3"], api.json("/v1/artifacts/app:1", &[])["blake3"]);
}
