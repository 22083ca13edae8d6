//! The parts that the charts are drawn from.

/// The width of every chart.
pub const WIDTH: f64 = 880.0;
/// The space at its edges.
pub const MARGIN: f64 = 24.0;
const COLOURS: [&str; 3] = ["#7cc0f5", "#3b8fe0", "#2360b8"];

/// A chart paints its own background, so it is legible on a light page and on a dark one.
const STYLE: &str = "\
svg{font-size:12px;font-family:-apple-system,'Segoe UI',Helvetica,Arial,sans-serif}
.paper{fill:#fff;stroke:#d1d9e0}.grid{stroke:#e4e8ec}.par{stroke:#d1242f;stroke-dasharray:5 3}
text{fill:#59636e}.strong{fill:#1f2328;font-weight:600}.title{font-size:17px}
.on-light{fill:#1f2328}.on-dark{fill:#fff}
@media(prefers-color-scheme:dark){.paper{fill:#0d1117;stroke:#3d444d}.grid{stroke:#262c36}
.par{stroke:#ff7b72}text{fill:#9198a1}.strong{fill:#f0f6fc}}";

/// The opening tag, the background, the title and the subtitle.
pub fn open(height: f64, title: &str, subtitle: &str) -> String {
    let title = title.replace('&', "&amp;").replace('<', "&lt;");
    let size = format!(r#"width="{WIDTH}" height="{height}""#);
    let view = format!("-1 -1 {} {}", WIDTH + 2.0, height + 2.0);
    let start = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="{view}">
<style>{STYLE}</style><rect class="paper" {size} rx="8"/>
<title>{title}</title>
"#
    );
    start
        + &text(MARGIN, 36.0, "start", "strong title", &title)
        + &text(MARGIN, 58.0, "start", "", subtitle)
}

/// A label. `anchor` and `class` are the attributes of those names.
pub fn text(x: f64, y: f64, anchor: &str, class: &str, words: &str) -> String {
    let position = format!(r#"x="{x:.1}" y="{y:.1}" text-anchor="{anchor}""#);
    format!("<text {position} class=\"{class}\">{words}</text>\n")
}

/// A horizontal line.
pub fn line(left: f64, right: f64, y: f64, class: &str) -> String {
    format!("<path d=\"M{left:.1} {y:.1}H{right:.1}\" class=\"{class}\"/>\n")
}

/// A rectangle in the colour of its series.
pub fn bar(x: f64, y: f64, width: f64, height: f64, series: usize) -> String {
    let area = format!(r#"x="{x:.1}" y="{y:.1}" width="{width:.1}" height="{height:.1}""#);
    format!("<rect {area} fill=\"{}\"/>\n", COLOURS[series % COLOURS.len()])
}
