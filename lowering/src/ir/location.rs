use mosaic_abi::artifact::Location;

use super::Loc;
use super::raw::spelling;

impl Loc {
    /// The innermost file position in it.
    pub fn position(self) -> Option<Location> {
        let (loc, inside) = (self.get(), |part| Self::new(part).position());
        if loc.is_file_line_col_range() {
            let (line, column) = (loc.file_line_col_range_start_line(), loc.file_line_col_range_start_column());
            let file = spelling(loc.file_line_col_range_filename());
            (line != 0).then_some(Location { file, line: line as u32, column: column as u32 })
        } else if loc.is_call_site() {
            inside(loc.call_site_callee()).or_else(|| inside(loc.call_site_caller()))
        } else if loc.is_name() {
            inside(loc.name_child_location())
        } else if loc.is_fused() {
            (0..loc.fused_num_locations()).find_map(|at| inside(loc.fused_location(at)))
        } else {
            None
        }
    }
}
