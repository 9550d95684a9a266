use mosaic_abi::artifact::Location;

use super::strings::bytes;

handle!(
    /// Where an op came from.
    Loc(MlirLocation)
);

impl Loc {
    /// The innermost file position in it.
    pub fn position(self) -> Option<Location> {
        if ffi!(mlirLocationIsAFileLineColRange(self.0)) {
            let file = ffi!(mlirLocationFileLineColRangeGetFilename(self.0));
            Some(Location {
                file: String::from_utf8_lossy(bytes(ffi!(mlirIdentifierStr(file)))).into_owned(),
                line: ffi!(mlirLocationFileLineColRangeGetStartLine(self.0)) as u32,
                column: ffi!(mlirLocationFileLineColRangeGetStartColumn(self.0)) as u32,
            })
            .filter(|position| position.line != 0)
        } else if ffi!(mlirLocationIsACallSite(self.0)) {
            let [callee, caller] =
                [ffi!(mlirLocationCallSiteGetCallee(self.0)), ffi!(mlirLocationCallSiteGetCaller(self.0))].map(Self);
            callee.position().or_else(|| caller.position())
        } else if ffi!(mlirLocationIsAName(self.0)) {
            Self(ffi!(mlirLocationNameGetChildLoc(self.0))).position()
        } else if ffi!(mlirLocationIsAFused(self.0)) {
            let mut parts = vec![self.0; ffi!(mlirLocationFusedGetNumLocations(self.0)) as usize];
            ffi!(mlirLocationFusedGetLocations(self.0, parts.as_mut_ptr()));
            parts.into_iter().find_map(|part| Self(part).position())
        } else {
            None
        }
    }
}
