//! Writes each target's seeds under the folder that it is given.

fn main() -> std::io::Result<()> {
    let root = std::path::PathBuf::from(std::env::args_os().nth(1).unwrap_or("corpus".into()));
    for (name, _, seeds) in covey_fuzz::targets() {
        std::fs::create_dir_all(root.join(name))?;
        for (number, seed) in seeds.iter().enumerate() {
            std::fs::write(root.join(name).join(format!("seed-{number}")), seed)?;
        }
    }
    Ok(())
}
