// The `mosaic` dialect. IRDL checks only the outline of each op; the passes that lower them check the rest.
module {
  irdl.dialect @mosaic {
    // Like `cf.assert`, with run-time values in its message.
    irdl.operation @assert {
      %bool = irdl.is i1
      %word = irdl.is i64
      %string = irdl.base "#builtin.string"
      irdl.operands(condition: %bool, values: variadic %word)
      irdl.attributes {"message" = %string}
    }

    // Private: marks a place that a thread may pass without end, if what it waits for has failed.
    irdl.operation @poll {}
  }
}
